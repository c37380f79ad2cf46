"""What this machine runs well."""

import torch


def has_fast_bfloat16() -> bool:
    """A CPU without the instructions runs bfloat16 four times slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
