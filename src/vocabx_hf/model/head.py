"""Run a model's head at some positions only, and see what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import has_shards
from vocabx_hf.model.remap import unwrapped

T = TypeVar("T")
# 128 MB in float32. A loss holds about five such tensors at its peak.
_LOGITS_AT_ONCE = 1 << 25


class HeadRun(NamedTuple):
    """Each has a row for each labelled position, and is on the device of the logits."""

    hidden: torch.Tensor
    scores: torch.Tensor
    """What the head gives. Some models scale or cap that into the logits."""
    logits: torch.Tensor
    labels: torch.Tensor


@contextmanager
def head_only_at(model: Model, wanted: torch.Tensor) -> Iterator[None]:
    """Within the block, the model's logits are one row: those of the wanted positions of its batch."""
    head = unwrapped(model).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: (given[0][wanted.to(given[0].device)][None],)):
        yield


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    was_training = model.training
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def run_head(model: Model, batch: Mapping[str, Any], max_positions: int) -> HeadRun | None:
    """At a batch's labelled positions, or an even sample of them. None if it has none."""
    labels = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    wanted = labels >= 0
    n_labelled = int(wanted.sum())
    if not n_labelled:
        return None
    stride = -(-n_labelled // max_positions)
    wanted &= wanted.flatten().cumsum(dim=0).view_as(wanted) % stride == 0

    seen: list[torch.Tensor] = []
    head = unwrapped(model).get_output_embeddings()
    inputs = on_device({name: value for name, value in batch.items() if name != "labels"}, model)
    with head_only_at(model, wanted), head.register_forward_hook(lambda _, given, out: seen.extend((given[0], out))):
        logits = model(**inputs, use_cache=False).logits[0].float()
    # A model that is split over devices has its head on the last, and returns its logits on the first.
    hidden, scores = (tensor[0].to(logits.device, torch.float32) for tensor in seen[-2:])
    return HeadRun(hidden, scores, logits, labels[wanted].to(logits.device))


def map_logits(
    model: Model, call: Callable[[], Any], wanted: torch.Tensor, use: Callable[[torch.Tensor, int], T]
) -> tuple[Any, list[T]]:
    """The output of `call`, which runs `model`, and `use(logits, first row)` for each chunk of the wanted positions.

    Only one chunk's logits are ever in memory, in the backward pass too. A sharded head runs only inside its model,
    and so gets one chunk.
    """
    root = unwrapped(model)
    head, config = root.get_output_embeddings(), root.config.get_text_config()
    size = max(int(wanted.sum()), 1) if has_shards(model) else max(_LOGITS_AT_ONCE // config.vocab_size, 1)
    seen: list[torch.Tensor] = []

    def first_chunk_only(_: Any, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        seen.append(given[0][wanted.to(given[0].device)])
        return (seen[0][None, :size],)

    with (
        head.register_forward_pre_hook(first_chunk_only),
        head.register_forward_hook(lambda *each: seen.append(each[2])),
    ):
        output = call()
    hidden, logits = seen[0], output.logits[0].float()
    results = [use(logits, 0)]
    if len(hidden) <= size:
        return output, results

    # What the model does to its head's scores must be done to the other chunks' too.
    cap, scores = getattr(config, "final_logit_softcapping", None), seen[1][0, :1].detach().to(logits)
    scale = float((scores * logits[:1].detach()).sum() / scores.square().sum())

    def use_chunk(chunk: torch.Tensor, start: int) -> T:
        scores = head(chunk).to(logits)
        return use(cap * (scores / cap).tanh() if cap else scale * scores, start)

    for start in range(size, len(hidden), size):
        results.append(checkpoint(use_chunk, hidden[start : start + size], start, use_reentrant=False))
    return output, results


def on_device(inputs: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Pixels take the model's precision too."""
    moved = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            moved[name] = value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
    return moved
