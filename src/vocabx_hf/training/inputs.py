"""What a script passes to a trainer's constructor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from peft import PeftConfig
from transformers import BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig

from vocabx_hf.hints import DataSet, Model, Processor


@dataclass
class TrainerInputs:
    """The arguments that the swap reads or replaces, under TRL's names. `loading` makes those that were left out."""

    model: Model = None
    """Its name, until `loading.ensure_model`."""
    args: SFTConfig = None
    processing_class: Processor = None
    train_dataset: DataSet = None
    eval_dataset: DataSet | Mapping[str, DataSet] | None = None
    formatting_func: Callable[[Any], Any] | None = None
    data_collator: Callable[[list[Any]], Any] | None = None
    peft_config: PeftConfig | None = None
    quantization_config: BitsAndBytesConfig | None = None
    callbacks: Sequence[TrainerCallback] | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """The rest, which go to the trainer as they came."""

    @classmethod
    def of_call(
        cls, init: Callable[..., None], positional: Sequence[Any], keywords: Mapping[str, Any]
    ) -> TrainerInputs:
        names = list(inspect.signature(init).parameters)[1:]  # The first is `self`.
        others = dict(**dict(zip(names, positional, strict=False)), **keywords)
        if others.get("processing_class") is None and "tokenizer" in others:  # Unsloth keeps the older name.
            others["processing_class"] = others.pop("tokenizer")
        known = {name: others.pop(name) for name in _NAMES if name in others}
        return cls(**known, others=others)

    def as_keywords(self) -> dict[str, Any]:
        """Those that are None are left out, since not every trainer or release takes them."""
        return {name: getattr(self, name) for name in _NAMES if getattr(self, name) is not None} | self.others


_NAMES = [each.name for each in fields(TrainerInputs) if each.name != "others"]
