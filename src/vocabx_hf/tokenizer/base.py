"""The base tokenizer, read from its tokenizer.json into the forms that learning needs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cached_property
from itertools import compress
from typing import Any
from unicodedata import is_normalized

import numpy as np
import regex
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vocabx_hf.errors import VocabXError
from vocabx_hf.tokenizer import byte_level, patterns, pre_tokenizers

_RESERVED = regex.compile(r"unused|reserved|SPECIAL_\d|control_\d")
_FEW_RESERVED = 512
_WHITESPACE_RUN = regex.compile(r"\n+|\t+|▁+")


class BaseBpe:
    """A BPE tokenizer. `named` holds the tokens that a template or a config refers to, which must stay.
    `resting` holds those that no text is split into, which learning takes for absent.

    Text is handled normalised, but with plain spaces even where the vocabulary writes `▁`.
    """

    def __init__(self, tokenizer: Tokenizer, named: Iterable[str] = (), resting: Iterable[str] = ()) -> None:
        self.spec: dict[str, Any] = json.loads(tokenizer.to_str())
        self.spec |= {"padding": None, "truncation": None}
        self.tokenizer = tokenizer
        self.vocab_size = tokenizer.get_vocab_size(with_added_tokens=True)
        self.named = set(named)
        self.resting = set(resting)
        model = self.spec["model"]
        if model["type"] != "BPE":
            raise VocabXError(
                f"The base tokenizer is {model['type']}, not BPE. Use a model with a BPE tokenizer, "
                "such as Qwen, Llama, Gemma, SmolLM or GPT-2."
            )
        steps = pre_tokenizers.steps_of(self.spec["pre_tokenizer"], "pretokenizers")
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if has_affixes or not (self.byte_level or (model.get("byte_fallback") and "▁" in model["vocab"])):
            raise VocabXError(
                "The base tokenizer's BPE cannot encode every text: it needs byte-level tokens or byte "
                "fallback, and no word affixes. Use a model such as Qwen, Llama, Gemma, SmolLM or GPT-2."
            )
        added = [token["content"] for token in self.spec["added_tokens"]]
        self.pattern = pre_tokenizers.fold(steps) if self.byte_level else pre_tokenizers.sentencepiece_pattern(added)
        self.metaspace = [{**step, "split": False} for step in steps if step["type"] == "Metaspace"]

        self.tokens: list[str] = sorted(model["vocab"].keys() - self.resting, key=model["vocab"].get)
        self.missing_bytes = [byte for byte in byte_level.byte_tokens(self.byte_level) if byte not in model["vocab"]]
        self.tokens += self.missing_bytes
        self.index = {token: i for i, token in enumerate(self.tokens)}
        self.added = self._added_tokens()
        self.added_pattern = regex.compile(patterns.trie(token["content"] for token in self.added))

    def _added_tokens(self) -> list[dict[str, Any]]:
        """The added tokens that stay so: not Gemma's runs of whitespace, nor its thousands of spare slots."""
        added = [
            token
            for token in self.spec["added_tokens"]
            if self.byte_level or not (_WHITESPACE_RUN.fullmatch(token["content"]) and token["content"] in self.index)
        ]
        spare = {token["content"] for token in added if _RESERVED.search(token["content"])} - self.named
        return [token for token in added if len(spare) <= _FEW_RESERVED or token["content"] not in spare]

    @cached_property
    def merges(self) -> NDArray[Any]:
        """(left, right, result) in order of rank, as positions in `tokens`."""
        index = self.index
        merges = [(index[left], index[right], index[left + right]) for left, right in self.spec["model"]["merges"]]
        return np.array(merges, np.int32).reshape(-1, 3)

    @cached_property
    def token_of_code(self) -> NDArray[Any]:
        """The token of each character that has one, or -1."""
        table = np.full(0x110000, -1, np.int32)
        for i, token in enumerate(self.tokens):
            if len(token) == 1:
                table[ord(token)] = i
        return table

    def merges_within(self, kept: NDArray[Any]) -> NDArray[Any]:
        """A mask of the merges whose three tokens are all kept."""
        left, right, result = self.merges.T
        return kept[left] & kept[right] & kept[result]

    def pruned(self, kept: NDArray[Any]) -> tuple[list[str], list[tuple[str, str]]]:
        """The tokens that a mask keeps, and the merges among them."""
        tokens, merges = self.tokens, self.merges[self.merges_within(kept)].tolist()
        return list(compress(tokens, kept.tolist())), [(tokens[left], tokens[right]) for left, right, _ in merges]

    @cached_property
    def once_added(self) -> set[str]:
        """Added tokens of the base that no longer are."""
        return {token["content"] for token in self.spec["added_tokens"]} - {token["content"] for token in self.added}

    @property
    def space_joins_digits(self) -> bool:
        return self.has_word("1")

    def has_word(self, word: str) -> bool:
        """Whether it is one token with the space before it."""
        return self.to_token_string(f" {word}") in self.index

    @cached_property
    def whitespace_runs(self) -> set[str]:
        return {token for token in self.once_added if _WHITESPACE_RUN.fullmatch(token)}

    @cached_property
    def _normaliser(self) -> Any:
        steps = pre_tokenizers.steps_of(self.spec["normalizer"], "normalizers")
        steps = [step for step in steps if "▁" not in (step.get("prepend"), step.get("content"))]
        spec = {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "model": {"type": "BPE", "vocab": {}, "merges": []},
        }
        normaliser = Tokenizer.from_str(json.dumps(spec)).normalizer
        if all(step["type"].startswith("NF") for step in steps):  # Python's check is far quicker than the change.
            forms = [step["type"] for step in steps]
            return lambda text: text if all(is_normalized(f, text) for f in forms) else normaliser.normalize_str(text)
        return normaliser.normalize_str

    def normalise(self, text: str) -> str:
        text = self._normaliser(text)
        return text if self.byte_level else text.replace("▁", " ")

    def to_token_string(self, text: str) -> str:
        return byte_level.to_token_string(text, self.byte_level)
