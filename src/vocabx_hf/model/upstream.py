"""Every private name of torch and transformers that this layer uses. Each has a contract test."""

from collections.abc import Collection

import torch

from vocabx_hf.hints import Model

# Activation checkpointing and torch.compile put a module inside another, under these names.
WRAPPED_MODULE_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")
# What loading a model quantised or sharded adds to its config. The private names differ by release.
LOADING_SETTINGS = ("quantization_config", "_pre_quantization_dtype", "_is_quantized", "distributed_config")


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def modules_kept_in_float32(model: Model) -> Collection[str]:
    """Parts of names. transformers loads these weights in float32 whatever dtype is asked for."""
    return model._keep_in_fp32_modules_strict or ()
