"""Run a model's head at some positions only, and see what it is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from vocabx_hf.hints import Model
from vocabx_hf.model.remap import unwrapped


class HeadRun(NamedTuple):
    """Each has a row for each labelled position, and is on the device of the logits."""

    hidden: torch.Tensor
    logits: torch.Tensor
    labels: torch.Tensor


@contextmanager
def head_only_at(model: Model, wanted: torch.Tensor) -> Iterator[None]:
    """Within the block, the model's logits are one row: those of the wanted positions of its batch."""
    head = unwrapped(model).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: (given[0][wanted.to(given[0].device)][None],)):
        yield


@contextmanager
def contiguous_head_input(model: Model) -> Iterator[None]:
    """Generation gives the head a slice. If the head is frozen, as under LoRA, torch then repeats it for each row.

    On a CPU that is a copy: 26 GB for 128 rows of a 1.7B model.
    """
    head = unwrapped(model).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: (given[0].contiguous(),)):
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
    with head_only_at(model, wanted), head.register_forward_hook(lambda _, given, __: seen.append(given[0])):
        logits = model(**inputs, use_cache=False).logits[0].float()
    # A model that is split over devices has its head on the last, and returns its logits on the first.
    hidden = seen[-1][0].to(logits.device, torch.float32)
    return HeadRun(hidden, logits, labels[wanted].to(logits.device))


def on_device(inputs: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Pixels take the model's precision too."""
    moved = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            moved[name] = value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
    return moved
