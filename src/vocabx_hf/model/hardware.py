"""What this machine runs well."""

from typing import Any

import torch


def has_fast_bfloat16() -> bool:
    """A CPU without the instructions runs bfloat16 four times slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def is_sharded(trainer: Any) -> bool:
    split = any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    return split or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
