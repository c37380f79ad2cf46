"""An adapted tokenizer, taken apart so that its vocabulary can grow.

Its new tokens are put to *rest*: they keep their ids, but no text is split into them. What is left is a base like any
other, on which a model can be fine-tuned as usual and a vocabulary can be learnt.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.hints import FastTokenizer
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.adapted import wrap
from vocabx_hf.tokenizer.byte_level import bytes_of_token
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, RESTING_KEY, WORD_PATTERN_KEY, manifest_of
from vocabx_hf.tokenizer.pieces import without_macros
from vocabx_hf.tokenizer.pre_tokenizers import steps_of


def growth_obstacle(tokenizer: FastTokenizer, report: Report | None) -> str:
    """Why this adapted tokenizer cannot gain tokens; empty if it can."""
    manifest = manifest_of(tokenizer)
    if report is None:
        return "its report is missing, which `vocabx repair` can copy back"
    if manifest["method"] != "vocabx" or report.tokens["encoder"] != "base":
        return "its tokenizer does not keep the base's merges and words"
    if WORD_PATTERN_KEY not in manifest or "literals" in manifest:
        return "its tokenizer is of a kind that only earlier releases made"
    return ""


def new_tokens_of(spec: dict[str, Any], report: Report) -> list[str]:
    """As tokenizer.json writes them. Added tokens aside, they have the last ids."""
    vocab = spec["model"]["vocab"]
    added = {token["content"] for token in spec["added_tokens"]}
    ordinary = sorted(vocab.keys() - added, key=vocab.get)
    return ordinary[len(ordinary) - sum(report.rows["new"].values()) :]


def without_subwords(spec: dict[str, Any], report: Report) -> Tokenizer:
    """The tokenizer of `spec`, with only the base's merges."""
    new_tokens = set(new_tokens_of(spec, report))
    merges = [pair for pair in spec["model"]["merges"] if "".join(pair) not in new_tokens]
    model = spec["model"] | {"merges": merges, "ignore_merges": False}
    return Tokenizer.from_str(json.dumps(spec | {"model": model, "padding": None, "truncation": None}))


@dataclass(frozen=True)
class EarlierVocabulary:
    tokenizer: FastTokenizer
    report: Report

    @property
    def manifest(self) -> dict[str, Any]:
        return manifest_of(self.tokenizer)

    @cached_property
    def spec(self) -> dict[str, Any]:
        return json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}

    @cached_property
    def new_tokens(self) -> list[str]:
        return new_tokens_of(self.spec, self.report)

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        return [(left, right) for left, right in self.spec["model"]["merges"]]

    @property
    def decisions(self) -> dict[str, tuple[str, str]]:
        """Each with an example of the text before and after it."""
        return {text: (before, after) for before, text, after in self.manifest["decisions"]}

    @property
    def tails(self) -> list[str]:
        return self.manifest.get("tails", [])

    @cached_property
    def macros(self) -> list[str]:
        is_byte_level = not self.spec["model"].get("byte_fallback")
        subwords = {left + right for left, right in self.merges}
        texts = [bytes_of_token(token, is_byte_level).decode() for token in self.new_tokens if token not in subwords]
        others = {*self.decisions, *self.tails}
        return [text for text in texts if text not in others]

    @property
    def boundary_pattern(self) -> str:
        """That of the forced boundaries; empty if there are none."""
        *firsts, words = self._patterns
        return next((pattern for pattern in firsts if not words.startswith(pattern)), "")

    @property
    def within_clauses(self) -> bool:
        """Whether a step of its own cuts the macros out first."""
        *firsts, words = self._patterns
        return any(map(words.startswith, firsts))

    @property
    def _patterns(self) -> list[str]:
        steps = steps_of(self.spec["pre_tokenizer"], "pretokenizers")
        patterns = [step["pattern"]["Regex"] for step in steps if step["type"] == "Split"]
        if self.spec["model"].get("byte_fallback"):
            return [pattern.replace("▁", " ") for pattern in patterns]
        return patterns

    def at_rest(self) -> FastTokenizer:
        """A tokenizer with the same ids, which splits text as the base does, apart from the tokens that were pruned."""
        spec = json.loads(without_macros(self.tokenizer, whole_words=False).to_str())
        tokenizer = wrap(without_subwords(spec, self.report), like=self.tokenizer)
        tokenizer.init_kwargs[MANIFEST_KEY] = {"method": CONTROL, RESTING_KEY: self.new_tokens}
        return tokenizer
