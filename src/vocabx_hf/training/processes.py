"""Work that one process does while the others wait."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch.distributed as dist

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.progress import warn

T = TypeVar("T")
R = TypeVar("R")

# Weak, so that `destroy_process_group` ends the group's threads. One that runs on as Python exits aborts the process.
_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()


def run_and_gather(work: Callable[[], T], takes_part: bool = True) -> list[T]:
    """Every process calls this. Those that take part run `work`, and all get its results, or raise its error.

    The results are in the order of the processes. They wait in a group of their own, since learning, scoring or
    uploading may outlast the training group's timeout.
    """
    if n_processes() == 1:
        return [work()] if takes_part else []
    group = _patient_group()
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        results = [work()] if takes_part else []
    except Exception as error:
        cause = str(error) if isinstance(error, VocabXError) else f"Another process failed: {first_line(error)}."
        dist.all_gather_object(outcomes, VocabXError(cause), group)
        raise
    dist.all_gather_object(outcomes, results, group)
    for outcome in outcomes:
        if isinstance(outcome, VocabXError):
            raise outcome
    outcomes[dist.get_rank()] = results  # Its own, and not a copy.
    return [result for outcome in outcomes for result in outcome]


def run_on_main(work: Callable[[], T]) -> T:
    """The first process runs `work`, and all get its result."""
    return run_and_gather(work, is_first())[0]


def share_out(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """Each process does `work` on its share of the items, and all get every result, in order."""
    n_shares = n_processes()
    own = items[dist.get_rank() if n_shares > 1 else 0 :: n_shares]
    shares = run_and_gather(lambda: work(own))
    return [shares[at % n_shares][at // n_shares] for at in range(len(items))]


def n_processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(message: str) -> None:
    """Tell the user once, however many processes there are."""
    if is_first():
        warn(message)


def on_all(holds: bool) -> bool:
    """Whether a condition holds in every process."""
    return not run_and_gather(lambda: None, not holds)


def _patient_group() -> Any:
    group = _groups.get("patient")
    if group is None:
        group = _groups["patient"] = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return group


@atexit.register
def _end_patient_group() -> None:
    """Most scripts never destroy their groups."""
    if _groups and dist.is_initialized():
        dist.destroy_process_group(_patient_group())
