"""The options that the trainer, the callback and the command line share, and those of a fine-tune."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.prices import Prices

DEFAULT_VOCAB_SIZE = 65_536
PRESETS = ("safe", "max")
METHODS = ("vocabx", "fvt", "mwt", "inplace_bpe", "superbpe", "boundless_bpe", "pruned_bpe", "none")
PROTECTIONS = ("decision", "copy", "none")


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    vocab_size: int | str | None = _option(
        None, "A ceiling on all rows, or 'auto'. Default: 65,536, or the base's size if smaller."
    )
    max_subwords: int | None = _option(None, "The most new subwords. Default: as many as earn a row.")
    max_macros: int | None = _option(None, "The most macros. Default: as many as earn a row.")
    prices: Prices = _option(Prices(), "A token's cost by field, such as 'assistant=30,system=0.1'.")  # noqa: RUF009
    preset: str = _option("safe", "'safe': only tokens that this much data can teach. 'max': most compression.")
    protect: str | Mapping[str, str] | None = _option(
        None, "'auto', 'none', or kinds by key, such as 'intent=decision,value=copy'. Default: by preset."
    )
    method: str = _option("vocabx", f"One of {', '.join(METHODS)}. The last keeps the base vocabulary, as a control.")
    min_exposure: int | None = _option(
        None, "For pruned_bpe: the uses below which a token gets no row. Default: 40% of the last merge's frequency."
    )
    seed: int = _option(0, "Chooses the rows that are held out for the report.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        names = [option.name for option in fields(cls)]
        for name in keywords:
            _check_choice("option", name, names)
        return cls(**keywords)

    def __post_init__(self) -> None:
        if self.vocab_size not in (None, "auto"):
            self._check_count("vocab_size", 1, " or 'auto'")
        for name in ("max_subwords", "max_macros", "min_exposure"):
            if getattr(self, name) is not None:
                self._check_count(name, 0)
        self._check_count("seed", 0)
        if not isinstance(self.prices, Prices):
            raise VocabXError(f"prices={self.prices!r} is not a Prices. Pass, say, Prices(assistant=7.4).")
        _check_choice("preset", self.preset, PRESETS)
        _check_choice("method", self.method, METHODS)
        if self.min_exposure is not None and self.method != "pruned_bpe":
            raise VocabXError("min_exposure is a setting of method='pruned_bpe'. Choose that method, or leave it out.")
        if isinstance(self.protect, Mapping):
            for key, kind in self.protect.items():
                _check_choice(f"protection for {key!r}", kind, PROTECTIONS)
            object.__setattr__(self, "protect", dict(self.protect))
        elif self.protect is not None:
            _check_choice("protect setting", self.protect, ("auto", "none"))

    def _check_count(self, name: str, least: int, alternative: str = "") -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise VocabXError(f"{name}={value!r} is not usable. Pass a whole number from {least} up{alternative}.")
        object.__setattr__(self, name, int(value))

    @property
    def finds_protections(self) -> bool:
        """Whether keys that the user did not name are judged from the data."""
        return self.protect == "auto" or (self.preset == "safe" and self.protect != "none")

    @property
    def named_protections(self) -> Mapping[str, str]:
        return self.protect if isinstance(self.protect, Mapping) else {}


@dataclass(frozen=True)
class Recipe:
    """How `vocabx adapt` fine-tunes."""

    epochs: float = 1
    learning_rate: float | None = None
    batch_size: int = 8
    max_length: int = 2048
    lora_rank: int = 0
    seed: int = 0


def _check_choice(what: str, value: object, choices: list[str] | tuple[str, ...]) -> None:
    if value not in choices:
        close = get_close_matches(str(value), choices, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise VocabXError(f"{value!r} is not a known {what}. {hint}Choose from: {', '.join(choices)}.")
