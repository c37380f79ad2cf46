"""The context and memory that a set of requests needs, so that two models can share one GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.backends import Workload
from vocabx_hf.measure.price_fit import longest_probe

# vLLM makes a hybrid model's blocks as large as a layer's recurrent state, and each request holds several.
_BLOCK, _HYBRID_BLOCK = 128, 2_048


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
