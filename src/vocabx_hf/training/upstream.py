"""Every private name of TRL and transformers that training uses. Each has a contract test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def collator_of(trainer: Any) -> Callable[[list[Any]], Any]:
    """As the data loader calls it: on examples less the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def prepare_dataset(trainer: Any, data_set: Any, packing: bool, formatting: Any, name: str) -> Any:
    return trainer._prepare_dataset(data_set, trainer.processing_class, trainer.args, packing, formatting, name)


def use_one_gpu(args: Any) -> None:
    """With several visible, `Trainer` would use `DataParallel`, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)


def card_tags(trainer: Any) -> set[str]:
    """TRL's trainers have tags, and transformers' own has none."""
    return set(trainer._tag_names) if stock_class(trainer).__module__.startswith("trl.") else set()


def stock_class(trainer: Any) -> type:
    """The class of TRL or transformers that a trainer's own class extends, or is."""
    return next(kind for kind in type(trainer).__mro__ if kind.__module__.startswith(("trl.", "transformers.")))
