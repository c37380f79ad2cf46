"""Encode a part of a text that an adapted tokenizer has split already, in its own way or without its macros."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import regex
from tokenizers import Tokenizer

from vocabx_hf.hints import FastTokenizer
from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE, bytes_of_token
from vocabx_hf.tokenizer.manifest import WORD_PATTERN_KEY, manifest_of
from vocabx_hf.tokenizer.pre_tokenizers import steps_of

_UNIT = regex.compile(rb"\s*(?:[\w\x80-\xff]+|.)", regex.DOTALL)


def prefill_ends(text: bytes) -> list[int]:
    """Where a prefill may end: after a word, a number or a mark."""
    return [match.end() for match in _UNIT.finditer(text)]


class Pieces:
    """A *piece* is a token that the merges reach. Macros and decisions are not: only the regex brings them about."""

    def __init__(self, tokenizer: FastTokenizer) -> None:
        self._manifest, self._backend = manifest_of(tokenizer), tokenizer.backend_tokenizer
        self._spec = json.loads(self._backend.to_str())
        self._byte_level = not self._spec["model"].get("byte_fallback")
        self.added = {token["id"]: token["content"] for token in self._spec["added_tokens"]}

    @cached_property
    def of_macros(self) -> dict[int, tuple[int, ...]]:
        """The pieces of each macro, by id. A decision is none: it is a choice of its own."""
        if self._spec["model"]["type"] != "BPE":
            return {}
        merged = {"".join(pair) for pair in self._spec["model"]["merges"]}
        decisions = {text.encode() for _, text, _ in self._manifest.get("decisions", ())}
        bpe = self._encoder([], whole_words=False).model
        return {
            i: tuple(piece.id for piece in bpe.tokenize(token))
            for token, i in self._spec["model"]["vocab"].items()
            if len(token) > 1
            and token not in merged
            and i not in self.added
            and not FALLBACK_BYTE.fullmatch(token)
            and self.bytes_of(i) not in decisions
        }

    def bytes_of(self, i: int) -> bytes:
        if i in self.added:
            return self.added[i].encode()
        token = self._backend.id_to_token(i)
        if not self._byte_level and FALLBACK_BYTE.fullmatch(token):
            return bytes([int(token[3:5], 16)])
        return bytes_of_token(token, self._byte_level)

    def piece_texts(self, ids: Sequence[int]) -> list[bytes]:
        """The bytes of each piece that spells these tokens. Added tokens are left out."""
        spelt = (self.of_macros.get(i, (i,)) for i in ids if i not in self.added)
        return [self.bytes_of(piece) for each in spelt for piece in each]

    def own(self, text: bytes) -> list[int] | None:
        """The ids under the tokenizer's own patterns; None if the bytes are not whole characters."""
        return self._encode(self._own, text)

    def stripped(self, text: bytes, whole_words: bool = False) -> list[int] | None:
        """The ids under the base's word pattern alone. With `whole_words`, a word that is a token is not merged."""
        return self._encode(self._stripped[whole_words], text)

    def _encode(self, encoder: Tokenizer, text: bytes) -> list[int] | None:
        try:
            decoded = text.decode()
        except UnicodeDecodeError:
            return None
        return encoder.encode(decoded if self._byte_level else decoded.replace(" ", "▁")).ids

    @cached_property
    def _own(self) -> Tokenizer:
        steps = steps_of(self._spec["pre_tokenizer"], "pretokenizers")
        return self._encoder([step for step in steps if step["type"] != "Metaspace"], whole_words=True)

    @cached_property
    def _stripped(self) -> list[Tokenizer]:
        steps = [step for step in _stripped_steps(self._spec, self._manifest) if step["type"] != "Metaspace"]
        return [self._encoder(steps, whole_words) for whole_words in (False, True)]

    def _encoder(self, steps: Sequence[dict[str, Any]], whole_words: bool) -> Tokenizer:
        """It adds nothing to the text, neither a BOS nor SentencePiece's leading space."""
        spec = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {**self._spec["model"], "ignore_merges": whole_words},
        }
        return Tokenizer.from_str(json.dumps(spec))


def without_macros(tokenizer: FastTokenizer, whole_words: bool) -> Tokenizer:
    """The whole tokenizer as a runtime has it that keeps our merges and applies the base's word pattern."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": _stripped_steps(spec, manifest_of(tokenizer))}
    spec["model"]["ignore_merges"] = whole_words
    return Tokenizer.from_str(json.dumps(spec))


def _stripped_steps(spec: dict[str, Any], manifest: dict[str, Any]) -> list[dict[str, Any]]:
    pattern = manifest[WORD_PATTERN_KEY]
    if spec["model"].get("byte_fallback"):
        pattern = pattern.replace(" ", "▁")
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = steps_of(spec["pre_tokenizer"], "pretokenizers")
    before = [step for step in steps if step["type"] == "Metaspace"]
    return [*before, split, *(step for step in steps if step["type"] == "ByteLevel")]
