"""One vLLM engine, for `serving`. These functions run in the engine's own process."""

import os
import time

from benchmarks import models, tasks

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Without it, vLLM finds its address by opening a socket to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# Both are about twice what the tasks need.
CONTEXT_LENGTH = 1024
MAX_TOKENS = 512
# Four engines must fit in memory together.
KV_CACHE_BYTES = 2**29
# vLLM's default depth for suffix decoding.
MAX_DRAFTED_TOKENS = 24

_llm = None


def load(folder, drafts, max_batch_size):
    global _llm
    os.environ.update(ENVIRONMENT)
    from vllm import LLM

    _llm = LLM(
        str(folder),
        dtype=models.fastest_dtype(),
        max_model_len=CONTEXT_LENGTH,
        max_num_seqs=max_batch_size,
        kv_cache_memory_bytes=KV_CACHE_BYTES,
        gpu_memory_utilization=0.01,  # The line above sets the size. This only has to pass vLLM's check.
        speculative_config={"method": "suffix", "num_speculative_tokens": MAX_DRAFTED_TOKENS} if drafts else None,
        enforce_eager=True,
        distributed_executor_backend="uni",
    )


def timed(examples, batch_size):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    chats = [example["prompt"] for example in examples]
    replies = []
    start = time.perf_counter()
    for first in range(0, len(chats), batch_size):
        replies += _llm.chat(chats[first : first + batch_size], greedy, use_tqdm=False)
    seconds = time.perf_counter() - start
    answers = [reply.outputs[0] for reply in replies]
    references = map(tasks.reference, examples)
    return {
        "ms": round(1000 * seconds),
        "requests": len(examples),
        "exact": sum(answer.text.strip() == reference for answer, reference in zip(answers, references, strict=True)),
        "tokens": sum(len(answer.token_ids) for answer in answers),
    }


def tune_drafter(settings, earlier, validation, batch_size):
    """Leave the drafter with its fastest setting, and return that."""

    def milliseconds(setting):
        _start_drafter(setting, earlier)
        return timed(validation, batch_size)["ms"]

    best = min(settings, key=milliseconds)
    _start_drafter(best, earlier)
    return best


def _start_drafter(setting, earlier):
    """Afresh, as if it had written the earlier examples' answers and nothing else."""
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    (drafter,) = _llm.collective_rpc(lambda worker: worker.model_runner.drafter)
    drafter.max_spec_factor, drafter.min_token_prob = setting
    cache = SuffixDecodingCache(drafter.max_tree_depth)
    drafter.suffix_cache = cache
    tokenizer = _llm.get_tokenizer()
    for i, example in enumerate(earlier):
        prompt = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True, return_dict=False)
        chat = tokenizer.apply_chat_template(example["prompt"] + example["completion"], return_dict=False)
        request = f"earlier {i}"
        cache.start_request(request, prompt)
        cache.add_active_response(request, chat[len(prompt) :])
        cache.stop_request(request)
    _llm.reset_prefix_cache()
