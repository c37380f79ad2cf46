"""The callback's work as a subclass and as a function. Neither changes TRL's classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from trl import SFTTrainer

from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.training.callback import VocabXCallback
from vocabx_hf.training.inputs import TrainerInputs
from vocabx_hf.training.swap import Settings, make_trainer
from vocabx_hf.training.trainer import attach

Options = VocabXConfig | Mapping[str, Any] | None


class VocabXSFTTrainer(SFTTrainer):
    """An `SFTTrainer` that swaps the vocabulary first.

    Args:
        vocabx: A `VocabXConfig`, or a mapping of the keywords of `VocabXCallback`. The rest are `SFTTrainer`'s.

    Example:
        VocabXSFTTrainer(model=model, train_dataset=examples, vocabx={"vocab_size": 32_768}).train()
    """

    def __init__(self, *positional: Any, vocabx: Options = None, **keywords: Any) -> None:
        init = super().__init__

        def make(**swapped: Any) -> VocabXSFTTrainer:
            init(**swapped)
            return self

        _swap_and_make(make, TrainerInputs.of_call(SFTTrainer.__init__, positional, keywords), vocabx)


def make_sft_trainer(*positional: Any, vocabx: Options = None, **keywords: Any) -> SFTTrainer:
    """A stock `SFTTrainer`, made after the swap. It takes the arguments of `VocabXSFTTrainer`."""
    return _swap_and_make(SFTTrainer, TrainerInputs.of_call(SFTTrainer.__init__, positional, keywords), vocabx)


def _swap_and_make(make: Callable[..., Any], inputs: TrainerInputs, vocabx: Options) -> SFTTrainer:
    if any(isinstance(callback, VocabXCallback) for callback in inputs.callbacks or ()):
        raise VocabXError("This trainer swaps the vocabulary itself. Remove the VocabXCallback, or use SFTTrainer.")
    options: dict[str, Any] = {"config": vocabx} if isinstance(vocabx, VocabXConfig) else dict(vocabx or {})
    trainer, swap = make_trainer(lambda swapped: make(**swapped.as_keywords()), inputs, Settings.of(**options))
    attach(trainer, swap)
    return trainer
