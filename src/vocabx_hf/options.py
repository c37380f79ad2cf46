"""The options that the trainer, the callback and the command line share, their presets, and those of a fine-tune."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.prices import Prices
from vocabx_hf.progress import warn
from vocabx_hf.registry import CONTROL, METHODS

DEFAULT_VOCAB_SIZE = 65_536
DEFAULT_MARGIN = 1.0
PROTECTIONS = ("decision", "copy", "none")
TRAINING_STEPS = ("embedding_rate", "token_dropout", "loops", "backoff", "growth")
"""What the callback changes in training, each of which `disabled_steps` switches off."""
# The options that still mean something when the vocabulary is given.
_WITHOUT_LEARNING = ("vocabulary", "exclude", "seed", "own_answers", "response_marker", "disabled_steps")


@dataclass(frozen=True, kw_only=True)
class Preset:
    min_examples: int
    """The fewest examples that a new token must occur in."""
    saving_ratio: float = 0
    """A new token must also save this many generated tokens for each of `min_examples`, after all the others."""
    is_for_training: bool = True
    """Whether tokens must be learnable: every admission rule applies, and protections are looked for.

    Without it, a macro may also start and end between digits and inside camelCase, and long numbers are not private.
    """
    warning: str = ""


PRESETS = {
    # A phrase of ten examples is common to several people's text. Each new token is one more choice for the model to
    # learn, and those that save little, being short or nearly the same as another, cost most accuracy for their saving.
    "safe": Preset(min_examples=10, saving_ratio=3),
    # A teacher words its answers alike, so fewer of them teach a token.
    "distill": Preset(min_examples=8),
    "max": Preset(
        min_examples=2,
        is_for_training=False,
        warning="preset='max' admits tokens that are too rare for a fine-tune to learn, and lets them start and end "
        "inside numbers and words. Compare the trained model with a control before serving it.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class VocabXConfig:
    """How a vocabulary is learnt. It is checked when it is made. Each option is a flag too, with this text as its help.

    Args:
        vocab_size: The most tokens in all, or "auto". By default 65,536, or more if pruning would lose, or the base's
            size if that is smaller.
        max_subwords: The most new subwords. By default as many as pay off.
        max_macros: The most new multi-word tokens. By default as many as pay off.
        prices: What a token costs to serve in each role. As a flag: "assistant=30,system=0.1".
        preset: "safe", the default, admits what a fine-tune on this data can learn; "distill" what a teacher can
            teach; "max" compresses most.
        min_examples: The fewest distinct examples that a new token must occur in. By default the preset's.
        protect: "auto", "none", or a mapping from an answer's key to "decision", "copy" or "none". By default the
            preset's. As a flag: "intent=decision,value=copy".
        method: "vocabx", a baseline from docs/methods.md, or "none" to train a control.
        min_exposure: For `pruned_bpe`, the number of uses below which a token is dropped. By default 40% of the last
            merge's frequency.
        seed: Chooses the examples that are held out for the report.
        vocabulary: A folder that `vocabx build` wrote. Its tokenizer is used as it is, and none is learnt.
        exclude: Strings that no new token may contain.
        disabled_rules: The names of admission rules to switch off. docs/options.md lists them.
        runtime: Does nothing now. Any model can be exported for llama.cpp.
        own_answers: Whether to train in two stages, the second on the model's own answers: True, False, or "auto"
            to do so where the answers hold prose. With False, prose is fused less.
        learn_prompts: Whether text that only prompts have, such as the system prompt, may become tokens.
        response_marker: What stands between a prompt and its answer in a `text` column, or "" if nothing does. By
            default it is found in the data.
        disabled_steps: The changes to training to switch off: "embedding_rate", "token_dropout", "loops", "backoff",
            or "growth", which adds tokens to a model that is adapted already.

    >>> VocabXConfig(vocab_size=32_768, exclude=["Acme"]).exclude
    ('Acme',)
    """

    vocab_size: int | str | None = None
    max_subwords: int | None = None
    max_macros: int | None = None
    prices: Prices = Prices()  # noqa: RUF009
    preset: str | None = None
    min_examples: int | None = None
    protect: str | Mapping[str, str] | None = None
    method: str = "vocabx"
    min_exposure: int | None = None
    seed: int = 0
    vocabulary: str | os.PathLike[str] | None = None
    exclude: Sequence[str] = ()
    disabled_rules: Sequence[str] = ()
    runtime: str | None = None
    own_answers: bool | str = "auto"
    learn_prompts: bool = False
    response_marker: str | None = None
    disabled_steps: Sequence[str] = ()

    @classmethod
    def resolve(cls, config: VocabXConfig | None, keywords: Mapping[str, Any]) -> VocabXConfig:
        """`config`, or the defaults, with the keywords laid over it."""
        if not isinstance(config, (cls, type(None))):
            raise VocabXError(f"config is a {type(config).__name__}. Pass a VocabXConfig, or the options as keywords.")
        for name in keywords:
            check_choice("option", name, [option.name for option in fields(cls)])
        return replace(config or cls(), **keywords)

    def __post_init__(self) -> None:
        if self.vocab_size not in (None, "auto"):
            self._check_count("vocab_size", 1, " or 'auto'")
        for name in ("max_subwords", "max_macros", "min_exposure"):
            if getattr(self, name) is not None:
                self._check_count(name, 0)
        if self.min_examples is not None:
            self._check_count("min_examples", 2)
        self._check_count("seed", 0)
        if not isinstance(self.prices, Prices):
            raise VocabXError(f"prices={self.prices!r} is not a Prices. Pass, say, Prices(assistant=7.4).")
        check_choice("preset", self.preset_name, PRESETS)
        check_choice("method", self.method, [*METHODS, CONTROL])
        if self.min_exposure is not None and self.method != "pruned_bpe":
            raise VocabXError("min_exposure is a setting of method='pruned_bpe'. Choose that method, or leave it out.")
        if self.disabled_rules and self.method not in ("vocabx", CONTROL):
            raise VocabXError(f"method={self.method!r} has no admission rules to disable. Leave out disabled_rules.")
        if isinstance(self.protect, Mapping):
            for key, kind in self.protect.items():
                check_choice(f"protection for {key!r}", kind, PROTECTIONS)
            object.__setattr__(self, "protect", dict(self.protect))
        elif self.protect is not None:
            check_choice("protect setting", self.protect, ("auto", "none"))
        if self.runtime is not None:
            check_choice("runtime", self.runtime, ["llama.cpp"])
            warn("runtime='llama.cpp' does nothing now: `vocabx export --format gguf` needs no option. Leave it out.")
            object.__setattr__(self, "runtime", None)
        self._check_strings("exclude")
        self._check_strings("disabled_rules")
        self._check_training()
        if self.vocabulary is not None:
            self._check_vocabulary()

    def _check_training(self) -> None:
        own_answers = str(self.own_answers).lower()
        check_choice("own_answers setting", own_answers, ("auto", "true", "false"))
        object.__setattr__(self, "own_answers", "auto" if own_answers == "auto" else own_answers == "true")
        if not isinstance(self.learn_prompts, bool):
            raise VocabXError(f"learn_prompts={self.learn_prompts!r} is not usable. Pass True or False.")
        if not isinstance(self.response_marker, (str, type(None))):
            raise VocabXError(f"response_marker={self.response_marker!r} is no text. Pass, say, '### Response:'.")
        self._check_strings("disabled_steps")
        for name in self.disabled_steps:
            check_choice("training step", name, TRAINING_STEPS)

    def _check_strings(self, name: str) -> None:
        given = getattr(self, name)
        if given is None:
            given = ()
        strings = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if not all(isinstance(string, str) and string for string in strings):
            raise VocabXError(f"{name}={given!r} is not usable. Pass a list of strings, none of them empty.")
        object.__setattr__(self, name, strings)

    def _check_vocabulary(self) -> None:
        if not isinstance(self.vocabulary, (str, os.PathLike)) or not os.fspath(self.vocabulary):
            raise VocabXError(f"vocabulary={self.vocabulary!r} is no path. Name a folder that `vocabx build` wrote.")
        for option in fields(self):
            if option.name not in _WITHOUT_LEARNING and getattr(self, option.name) != option.default:
                raise VocabXError(
                    f"With vocabulary=, nothing is learnt, so {option.name} would have no effect. "
                    "Give it to `vocabx build` instead."
                )

    def _check_count(self, name: str, least: int, alternative: str = "") -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise VocabXError(f"{name}={value!r} is not usable. Pass a whole number from {least} up{alternative}.")
        object.__setattr__(self, name, int(value))

    @property
    def resolved_preset(self) -> Preset:
        preset = PRESETS[self.preset_name]
        return replace(preset, min_examples=self.min_examples) if self.min_examples else preset

    @property
    def preset_name(self) -> str:
        return "safe" if self.preset is None else self.preset

    def for_a_teacher(self) -> VocabXConfig:
        """A teacher changes the default preset, and not one that the user chose."""
        return self if self.preset or self.vocabulary else replace(self, preset="distill")

    def for_a_control(self) -> VocabXConfig:
        return VocabXConfig(method=CONTROL, seed=self.seed, response_marker=self.response_marker)

    def excludes(self, text: str) -> bool:
        return any(string in text for string in self.exclude)

    def for_report(self) -> dict[str, Any]:
        """Reports get published, so this holds no local path and none of the user's text."""
        private = ("vocabulary", "exclude", "response_marker")
        options = {name: value for name, value in asdict(self).items() if name not in private}
        return options | {
            "preset": self.preset_name,
            "disabled_rules": list(self.disabled_rules),
            "disabled_steps": list(self.disabled_steps),
            "n_excluded": len(self.exclude),
        }

    @property
    def finds_protections(self) -> bool:
        """Whether keys that the user did not name are judged from the data."""
        return self.protect == "auto" or (self.resolved_preset.is_for_training and self.protect != "none")

    @property
    def named_protections(self) -> Mapping[str, str]:
        return self.protect if isinstance(self.protect, Mapping) else {}


@dataclass(frozen=True)
class FinetuneConfig:
    """How `vocabx adapt` fine-tunes."""

    epochs: float = 1
    learning_rate: float | None = None
    batch_size: int = 8
    max_length: int = 2048
    lora_rank: int = 0
    seed: int = 0
    report_to: Sequence[str] = ()
    rate_factor: float = 1
    """It scales the default learning rate, and not one that was given."""

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise VocabXError(f"At a learning rate of {self.learning_rate:g} nothing is learnt. Give one above 0.")


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in list(choices):
        close = get_close_matches(str(value), choices, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise VocabXError(f"{value!r} is not a known {what}. {hint}Choose from: {', '.join(choices)}.")
