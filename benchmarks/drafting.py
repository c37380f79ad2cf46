"""Time a control and an adapted model in vLLM, with and without suffix decoding, which drafts from earlier answers.

    python benchmarks/drafting.py [CORPORA TASK CONTROL ADAPTED]    run what is missing, then print the table

The four engines, a process each, take turns on the same requests, so that a change in the machine's speed falls on
all. It needs vLLM and arctic-inference, which builds against the installed torch:

    pip install nanobind==2.9.2 ninja cmake grpcio-tools wheel
    pip install --no-deps --no-build-isolation arctic-inference==0.1.1
"""

import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context

import tasks
from common import HERE, print_table, stored

BATCH_SIZES, N_A_TURN, N_TURNS, N_EARLIER = (1, 16), 16, 7, 1600
ARMS = [f"{side} {mode}" for side in ("control", "ours") for mode in ("plain", "drafting")]
# (the most tokens drafted for each one matched, a draft's least probability). The first is vLLM's default.
SETTINGS = ((1, 0.1), (4, 0.1), (4, 0.5))


def load(folder, drafting):
    from vocabx_hf.measure.backends.with_vllm import ENVIRONMENT

    global llm
    os.environ.update(ENVIRONMENT)
    from vllm import LLM

    from vocabx_hf.model.hardware import has_fast_bfloat16

    llm = LLM(
        folder,
        dtype="bfloat16" if has_fast_bfloat16() else "float32",
        max_model_len=1024,
        max_num_seqs=max(BATCH_SIZES),
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.01,
        speculative_config={"method": "suffix", "num_speculative_tokens": 24} if drafting else None,
        enforce_eager=True,
        distributed_executor_backend="uni",
    )


def timed(examples, batch_size):
    from vllm import SamplingParams

    greedy, chats = SamplingParams(temperature=0, max_tokens=512), [example["prompt"] for example in examples]
    start = time.perf_counter()
    batches = [llm.chat(chats[at : at + batch_size], greedy, use_tqdm=False) for at in range(0, len(chats), batch_size)]
    seconds, answers = time.perf_counter() - start, [each.outputs[0] for batch in batches for each in batch]
    return {
        "ms": round(1000 * seconds),
        "requests": len(examples),
        "exact": sum(a.text.strip() == e["completion"][0]["content"] for a, e in zip(answers, examples, strict=True)),
        "tokens": sum(len(answer.token_ids) for answer in answers),
    }


def start_drafter(setting, earlier):
    """Afresh, as if it had written the earlier examples' answers and nothing else."""
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    (drafter,) = llm.collective_rpc(lambda worker: worker.model_runner.drafter)
    drafter.max_spec_factor, drafter.min_token_prob = setting
    drafter.suffix_cache = cache = SuffixDecodingCache(drafter.max_tree_depth)
    encode = partial(llm.get_tokenizer().apply_chat_template, return_dict=False)
    for i, example in enumerate(earlier):
        cache.start_request(name := f"earlier {i}", prompt := encode(example["prompt"], add_generation_prompt=True))
        cache.add_active_response(name, encode(example["prompt"] + example["completion"])[len(prompt) :])
        cache.stop_request(name)
    llm.reset_prefix_cache()


def tune(earlier, validation, batch_size):
    def milliseconds(setting):
        start_drafter(setting, earlier)
        return timed(validation, batch_size)["ms"]

    start_drafter(best := min(SETTINGS, key=milliseconds), earlier)
    return best


def measure(corpora, task, folders):
    train, validation, test = (tasks.examples(corpora, task, split) for split in ("train", "validation", "test"))
    result, unseen = {}, iter(test)
    with ExitStack() as stack:
        engines = {arm: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for arm in ARMS}

        def call(arm, *given):
            return engines[arm].submit(*given).result()

        for arm in ARMS:
            call(arm, load, folders[arm.split()[0]], "drafting" in arm)
        for size in BATCH_SIZES:
            totals, settings = {arm: Counter() for arm in ARMS}, {}
            for arm in ARMS:
                call(arm, timed, validation[-2:], size)
                if "drafting" in arm:
                    settings[arm] = call(arm, tune, train[:N_EARLIER], validation[:N_A_TURN], size)
            for _ in range(N_TURNS):
                examples = [next(unseen) for _ in range(N_A_TURN)]
                for arm in ARMS:
                    totals[arm].update(call(arm, timed, examples, size))
            result[str(size)] = {arm: {**totals[arm], "setting": settings.get(arm)} for arm in ARMS}
    return result


def rows():
    for task, by_size in sorted(json.loads((HERE / "results" / "drafting.json").read_text()).items()):
        for size, found in by_size.items():
            each = [found[arm]["ms"] / found[arm]["requests"] for arm in ARMS]
            savings = (f"{1 - ours / control:.0%}" for control, ours in zip(each[:2], each[2:], strict=True))
            yield f"`{task}`", size, *(f"{ms:,.0f}" for ms in each), *savings


if __name__ == "__main__":
    if sys.argv[1:]:
        corpora, task, control, adapted = sys.argv[1:]
        stored("drafting", task, partial(measure, corpora, task, {"control": control, "ours": adapted}))
    arms = ["Control", "Control, drafting", "Ours", "Ours, drafting"]
    print_table(["Task", "Batch", *arms, "Time saved", "Time saved, both drafting"], rows())
