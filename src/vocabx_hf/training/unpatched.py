"""The callback's work as a subclass and as a function, for those who want nothing patched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trl import SFTTrainer

from vocabx_hf.training.rows import scored_rows
from vocabx_hf.training.run import Run
from vocabx_hf.training.swap import bind, swap_vocabulary


class VocabXSFTTrainer(SFTTrainer):
    """An `SFTTrainer` that swaps the vocabulary first. `vocabx` holds the keywords of `VocabXCallback`.

    VocabXSFTTrainer(model=model, train_dataset=rows, vocabx={"vocab_size": 32_768}).train()
    """

    def __init__(self, *positional: Any, vocabx: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        arguments = bind(positional, keywords)
        with swap_vocabulary(arguments, vocabx or {}) as tokenizer:
            super().__init__(**arguments)
        Run(self, tokenizer, scored_rows(arguments))


def make_sft_trainer(*positional: Any, vocabx: Mapping[str, Any] | None = None, **keywords: Any) -> Any:
    """A stock `SFTTrainer`, made after the swap. It takes the arguments of `VocabXSFTTrainer`."""
    arguments = bind(positional, keywords)
    with swap_vocabulary(arguments, vocabx or {}) as tokenizer:
        trainer = SFTTrainer(**arguments)
    Run(trainer, tokenizer, scored_rows(arguments))
    return trainer
