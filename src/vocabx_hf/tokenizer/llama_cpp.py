"""How llama.cpp splits text with a BPE vocabulary, so that its ids can be foretold without running it.

It takes no regex from a model's file. It first cuts out *literals* (added tokens, and tokens marked USER_DEFINED),
then splits what is left into words by one of its built-in patterns, and merges within each word.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE, bytes_of_token, to_token_string
from vocabx_hf.tokenizer.pre_tokenizers import steps_of

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_GPT4 = (
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
_WITH_MARKS = _GPT4.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


@dataclass(frozen=True)
class WordSplitter:
    """One of llama.cpp's pre-tokenizers. Its name in a GGUF file also decides `ignore_merges`."""

    name: str
    patterns: tuple[str, ...]
    byte_level: bool = True
    ignore_merges: bool = False

    @cached_property
    def _steps(self) -> Any:
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in self.patterns])

    def words(self, text: str) -> list[str]:
        return [word for word, _ in self._steps.pre_tokenize_str(text)]


WORD_SPLITTERS = (
    WordSplitter("gpt-2", (_GPT2,)),
    WordSplitter("smollm", (r"\p{N}", _GPT2)),
    WordSplitter("qwen2", (_GPT4.replace("DIGITS", r"\p{N}"),)),
    WordSplitter("qwen35", (_WITH_MARKS.replace("DIGITS", r"\p{N}"),)),
    WordSplitter("llama-bpe", (_GPT4.replace("DIGITS", r"\p{N}{1,3}"),), ignore_merges=True),
    WordSplitter("gemma4", (r"[^\n]+|\n+",), byte_level=False),
)


def longest_first(literals: Iterable[str]) -> list[str]:
    """llama.cpp's order, by bytes. It has none among equals."""
    return sorted(literals, key=lambda literal: (-len(literal.encode()), literal))


def find_literals(text: str, ordered: Sequence[str]) -> list[tuple[int, str]]:
    """(start, literal) from left to right. Each literal in turn takes every place that is still free.

    >>> find_literals("abcd ab", ["bcd", "ab"])
    [(1, 'bcd'), (5, 'ab')]
    """
    found = []
    for literal in ordered:
        if (start := text.find(literal)) >= 0:
            while start >= 0:
                found.append((start, literal))
                start = text.find(literal, start + len(literal))
            text = text.replace(literal, "\0" * len(literal))  # No literal holds a NUL: llama.cpp reads C strings.
    return sorted(found)


class LlamaCppTokenizer:
    """The vocabulary of a tokenizer.json, as llama.cpp would use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.spec: dict[str, Any] = json.loads(tokenizer.to_str())
        self.vocab: dict[str, int] = self.spec["model"]["vocab"]
        steps = steps_of(self.spec["pre_tokenizer"], "pretokenizers")
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self.added: dict[str, int] = {
            token["content"]: token["id"]
            for token in self.spec["added_tokens"]
            # Gemma's runs of `▁` stand for spaces, and merges reach them.
            if self.byte_level or token["content"].strip("▁") or token["content"] not in self.vocab
        }
        self._bpe = Tokenizer.from_str(json.dumps({"model": {**self.spec["model"], "ignore_merges": False}})).model

    @cached_property
    def possible_literals(self) -> dict[str, int]:
        """The ids, by text, of the tokens that no merge makes or uses, and that llama.cpp could match as they are."""
        merged = {token for left, right in self.spec["model"]["merges"] for token in (left, right, left + right)}
        found = {}
        for token in self.vocab.keys() - merged - self.added.keys():
            try:
                text = bytes_of_token(token, self.byte_level).decode()
            except UnicodeDecodeError:
                continue
            # A literal is stored as plain text, and llama.cpp refuses two tokens stored alike, as `é` and 0xE9 are.
            can_be_stored = "\0" not in text and (text == token or text not in self.vocab)
            if len(token) > 1 and not FALLBACK_BYTE.fullmatch(token) and can_be_stored:
                found[text] = self.vocab[token]
        return found

    def encode(self, texts: Iterable[str], splitter: WordSplitter, literals: Mapping[str, int]) -> Iterator[list[int]]:
        """Each text's ids, with no BOS added."""
        ids_of = {**literals, **self.added}
        ordered = longest_first(ids_of)
        for text in texts:
            ids, done = [], 0
            for start, literal in find_literals(text, ordered):
                ids += [*self._merged(text[done:start], splitter), ids_of[literal]]
                done = start + len(literal)
            yield [*ids, *self._merged(text[done:], splitter)]

    def _merged(self, text: str, splitter: WordSplitter) -> Iterator[int]:
        for word in splitter.words(text):
            whole = splitter.ignore_merges or not (splitter.byte_level or word.strip("\n"))
            word = to_token_string(word, self.byte_level)
            if whole and word in self.vocab:
                yield self.vocab[word]
            else:
                yield from (token.id for token in self._bpe.tokenize(word))
