"""What this machine runs well."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vocabx_hf.hints import AnyTrainer, Model
from vocabx_hf.model.upstream import cpu_has_bfloat16

T = TypeVar("T")
R = TypeVar("R")


def has_fast_bfloat16() -> bool:
    """A CPU without the instructions runs bfloat16 four times slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()


def is_sharded(trainer: AnyTrainer) -> bool:
    return has_shards(trainer.model) or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled


def has_shards(model: Model) -> bool:
    """Whether each process holds only a part of the weights, as under FSDP2 and ZeRO-3."""
    return any(hasattr(weights, "device_mesh") or hasattr(weights, "ds_id") for weights in model.parameters())


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether bitsandbytes has quantised a parameter, so that neither its shape nor its values are the weights'."""
    return type(tensor).__module__.startswith("bitsandbytes")


def keep_packed_layout(model: Model) -> Any:
    """On some CPUs bitsandbytes repacks a layer at its first evaluation, after which it neither trains nor merges."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.state_dict()  # This undoes any repacking.
            module.support_avx512bf16_for_cpu = False
    return model


def best_device() -> str:
    available = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((name for name, backend in available.items() if backend.is_available()), "cpu")


def local_part(weights: torch.Tensor) -> torch.Tensor:
    """This process's part of a parameter. It shares the parameter's memory."""
    data = getattr(weights, "ds_tensor", weights).data
    return data.to_local() if hasattr(data, "to_local") else data


def attention_for_any_shape() -> AbstractContextManager[Any]:
    """Without cuDNN's kernel, which builds a graph for each new shape, as each step of decoding has."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def backing_off(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """A result for each item. A batch that the device has no room for is done in halves."""
    try:
        return work(items)
    except torch.OutOfMemoryError:
        if len(items) == 1:
            raise
    torch.cuda.empty_cache()  # Outside the handler, whose traceback holds the failed batch's tensors.
    return backing_off(work, items[: len(items) // 2]) + backing_off(work, items[len(items) // 2 :])
