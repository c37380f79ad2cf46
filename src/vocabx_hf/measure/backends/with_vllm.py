"""Time vLLM's offline engine, stepping it by hand to see when each token comes.

It gets only the context and memory that the requests need, so that two models can share one GPU.
"""

import os
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.backends import Batch, Completion, Engine, Request, Workload, outcome_of
from vocabx_hf.measure.backends.local import MAX_NGRAM, N_SPECULATED_TOKENS, LocalBackend
from vocabx_hf.measure.price_fit import longest_probe

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",  # Without it, vLLM finds its address by opening a socket to a public one.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_MIN_BATCHED_TOKENS = 8_192
# The most tokens in a block of vLLM's cache.
_BLOCK = 128
# It makes a hybrid model's blocks as large as a layer's recurrent state, and each request holds several.
_HYBRID_BLOCK = 2_048


class VllmBackend(LocalBackend):
    package = "vllm"

    def __init__(self, name: str, engine: Engine, workload: Workload) -> None:
        if any(request.images for request in workload.requests):
            raise VocabXError("--backend vllm reads no images. Start `vllm serve` on each model, and give --url.")
        super().__init__(name)
        if workload.dtype != "auto":
            self.dtype = workload.dtype
        os.environ.update(ENVIRONMENT | os.environ)
        from vllm import LLM

        ngram = {"method": "ngram", "num_speculative_tokens": N_SPECULATED_TOKENS, "prompt_lookup_max": MAX_NGRAM}
        n_context = context_length(workload, self.ids_of, getattr(self.config, "max_position_embeddings", None))
        n_cached = min(workload.batch_size, workload.max_cache_tokens // n_context)
        n_cache_bytes = cache_bytes(self.config, n_context, n_cached, getattr(torch, self.dtype).itemsize)
        self._llm = LLM(
            name,
            dtype=self.dtype,
            max_model_len=n_context,
            max_num_seqs=workload.batch_size,
            # By default this follows from the two above, and vLLM refuses one below an image or a hybrid block.
            max_num_batched_tokens=max(n_context, _MIN_BATCHED_TOKENS),
            limit_mm_per_prompt={"image": 0, "video": 0, "audio": 0},
            kv_cache_memory_bytes=n_cache_bytes,
            enable_prefix_caching=engine.prefix_caching,
            speculative_config={**ngram, "prompt_lookup_min": 1} if engine.speculation else None,
            gpu_memory_utilization=self._share_of_memory(name, n_cache_bytes),
            enforce_eager=self.device == "cpu",
            distributed_executor_backend="uni",
        )
        self._numbers = count()

    def _share_of_memory(self, name: str, n_cache_bytes: int) -> float:
        """vLLM starts only if this share is free, even when it is told the size of its cache."""
        if self.device == "cpu":
            return 0.01
        with torch.device("meta"):
            n_weights = AutoModel.from_config(AutoConfig.from_pretrained(name)).num_parameters()
        n_weights += self.config.vocab_size * self.config.hidden_size  # The head.
        needed = n_weights * getattr(torch, self.dtype).itemsize + n_cache_bytes
        free, total = torch.cuda.mem_get_info()
        if needed > free:
            raise MemoryError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of the GPU is free")
        return needed / total

    def run(self, requests: list[Request]) -> Batch:
        from vllm import SamplingParams

        engine = self._llm.llm_engine
        start = time.perf_counter()
        names = [str(next(self._numbers)) for _ in requests]
        for name, request in zip(names, requests, strict=True):
            settings = SamplingParams(
                temperature=0 if request.seed is None else 1,
                seed=request.seed,
                max_tokens=request.max_tokens,
                ignore_eos=request.forced,
                skip_special_tokens=False,
            )
            engine.add_request(name, {"prompt_token_ids": self.ids_of(request.prompt, request.chat)}, settings)
        first: dict[str, float] = {}
        done = {}
        while engine.has_unfinished_requests():
            for output in engine.step():
                seconds = time.perf_counter() - start
                answer = output.outputs[0]
                first.setdefault(output.request_id, seconds)
                if output.finished:
                    done[output.request_id] = Completion(
                        outcome_of(answer.text, answer.finish_reason),
                        answer.text,
                        len(output.prompt_token_ids),
                        output.num_cached_tokens,
                        len(answer.token_ids),
                        seconds,
                        first[output.request_id],
                    )
        return Batch(time.perf_counter() - start, [done[name] for name in names])


def context_length(workload: Workload, ids_of: Callable[[str, bool], list[int]], limit: int | None) -> int:
    """The longest prompt with its answer, probes included, or the model's own limit if that is less."""
    lengths = [(len(ids_of(request.prompt, request.chat)), request.max_tokens) for request in workload.requests]
    n_prompt = max(n for n, _ in lengths)
    if limit and n_prompt >= limit:
        raise VocabXError(f"A prompt has {n_prompt:,} tokens, and the model reads {limit:,}. Leave out such examples.")
    needed = max(*map(sum, lengths), longest_probe(n_prompt, workload.batch_size))
    return min(needed, limit or needed)


def cache_bytes(config: Any, n_context: int, batch_size: int, value_bytes: int) -> int:
    """The keys and values of a full batch, and of one more request, whose prefix can then stay cached."""
    # Read as a dict, since a config whose layers differ refuses to give one size as an attribute.
    sizes = config.to_dict()
    layers = [sizes, *(sizes | each for each in (sizes.get("per_layer_config") or {}).values())]
    usual = config.hidden_size // config.num_attention_heads
    width = max(
        (layer.get("num_key_value_heads") or config.num_attention_heads) * (layer.get("head_dim") or usual)
        for layer in layers
    )
    token_bytes = 2 * config.num_hidden_layers * width * value_bytes
    return token_bytes * (n_context + 2 * block_size(config)) * (batch_size + 1)


def block_size(config: Any) -> int:
    """The most tokens in one block of a cache. Each request may waste one, and its drafts take another."""
    kinds = config.to_dict().get("layer_types") or ()
    return _HYBRID_BLOCK if any(kind in ("linear_attention", "mamba") for kind in kinds) else _BLOCK
