"""Every private name of TRL, transformers and DeepSpeed that training uses. Each has a contract test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import trl

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.hints import AnyTrainer, DataSet


def collator_of(trainer: AnyTrainer) -> Callable[[list[Any]], Any]:
    """As the data loader calls it: on examples less the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def prepare_dataset(trainer: AnyTrainer, data_set: DataSet, packing: bool, formatting: Any, name: str) -> Any:
    return trainer._prepare_dataset(data_set, trainer.processing_class, trainer.args, packing, formatting, name)


def use_one_gpu(args: Any) -> None:
    """With several visible, `Trainer` would use `DataParallel`, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)


def is_in_fragments(matrix: Any) -> bool:
    """As under ZeRO 1 and 2. `make test-deepspeed` tests this and the next."""
    return hasattr(matrix, "_hp_mapping")


def zero_fragment(matrix: Any) -> Any:
    """Where this process's part of a matrix lies in the optimizer's, or None if it has none."""
    return matrix._hp_mapping


def with_accelerate_config(launcher_words: list[str]) -> list[str]:
    """`--accelerate_config` takes a file, or the name of one of TRL's own, such as fsdp2."""
    from trl.cli.accelerate_config import resolve_accelerate_config_argument

    try:
        return resolve_accelerate_config_argument(launcher_words)
    except ValueError as error:
        raise VocabXError(f"TRL refused the arguments: {first_line(error)}.") from error


def card_tags(trainer: AnyTrainer) -> set[str]:
    """TRL's trainers have tags, and transformers' own has none."""
    return set(trainer._tag_names) if stock_class(trainer).__module__.startswith("trl.") else set()


def stock_class(trainer: AnyTrainer) -> type:
    """The class of TRL or transformers that a trainer's own class extends, or is. Unsloth replaces TRL's."""
    return next(
        kind
        for kind in type(trainer).__mro__
        if kind.__module__.startswith(("trl.", "transformers.")) or kind is getattr(trl, kind.__name__, None)
    )
