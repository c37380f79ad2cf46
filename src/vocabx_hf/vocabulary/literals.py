"""`runtime="llama.cpp"`: make the tokenizer split every text as llama.cpp will, and keep the tokens that suit that.

There, a macro or a decision is a literal. It matches anywhere, the longest first, and knows no forced boundary. So a
literal is dropped if, on the examples, it breaks what those boundaries protect.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.corpus.store import DocumentStore
from vocabx_hf.errors import VocabXError
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.registry import LLAMA_CPP
from vocabx_hf.tokenizer import patterns
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.llama_cpp import WORD_SPLITTERS, WordSplitter, can_be_literal, find_literals, longest_first
from vocabx_hf.tokenizer.patterns import END, START, trie
from vocabx_hf.tokenizer.pre_tokenizers import steps_of
from vocabx_hf.tokenizer.probes import probe_texts
from vocabx_hf.vocabulary.methods.interface import Selection

MAX_HARMFUL_SHARE = 0.02
_SAMPLE_BYTES = 4 << 20


def word_splitter_of(base: BaseBpe) -> WordSplitter:
    """The pre-tokenizer of llama.cpp's that splits as the base's does."""
    normalisers = {step["type"] for step in steps_of(base.spec["normalizer"], "normalizers")}
    own = WordSplitter("", (base.pattern,))
    for splitter in WORD_SPLITTERS:
        if base.byte_level and splitter.byte_level and normalisers <= {"NFC"}:
            if all(splitter.words(text) == own.words(text) for text in probe_texts(300)):
                return splitter
        elif not (base.byte_level or splitter.byte_level or base.metaspace) and normalisers == {"Replace"}:
            return splitter
    raise VocabXError(
        f"runtime={LLAMA_CPP!r} needs a base whose words are split as SmolLM2's, GPT-2's, Qwen's, Llama 3's or "
        "Gemma 3's are, and this one's are not. Use such a model, or leave runtime out."
    )


def split_patterns(base: BaseBpe, literals: Iterable[str]) -> list[str]:
    """The regexes that, one after another, split a text as llama.cpp does.

    One regex takes the leftmost literal, where llama.cpp takes the longest. So a literal waits for a later regex than
    any longer one that can start inside it, and that regex passes over the literals that are cut out already.
    """
    ordered = longest_first(literals)
    tiers: list[list[str]] = []
    starts: set[str] = set()
    for literal in ordered:
        if not tiers or not starts.isdisjoint(_suffixes(literal)):
            tiers.append([])
            starts = set()
        tiers[-1].append(literal)
        starts.update(_prefixes(literal))
    found: list[str] = []
    earlier: list[str] = []
    for tier in tiers:
        within = regex.compile(trie(tier))
        holders = [literal for literal in earlier if within.search(literal)]
        found.append(_unless_whole(holders, trie(tier)))
        earlier += tier
    # SentencePiece's words are lines. None may look like a fallback byte, which `ignore_merges` would find.
    words = base.pattern if base.byte_level else rf"<(?=0x[0-9A-F]{{2}}>(?![^\n]))|{word_splitter_of(base).patterns[0]}"
    return [*found, _unless_whole(ordered, words)]


def _unless_whole(literals: Sequence[str], pattern: str) -> str:
    return f"{START}{trie(literals)}{END}|{pattern}" if literals else pattern


def _prefixes(text: str) -> Iterator[str]:
    return (text[:end] for end in range(1, len(text)))


def _suffixes(text: str) -> Iterator[str]:
    return (text[start:] for start in range(1, len(text)))


def without_ties(best_first: Iterable[str], added: Sequence[str]) -> list[str]:
    """Leave out each literal whose place in llama.cpp's order would be left to chance, or be ahead of an added token's.

    That is one that can overlap a better one of its own length, or an added token that is no longer than it.

    >>> without_ties(["ab", "bc", "bcd", "x<s"], added=["<s>"])
    ['ab', 'bcd']
    """
    starts: dict[int, set[str]] = defaultdict(set)
    ends: dict[int, set[str]] = defaultdict(set)
    shortest_starting: dict[str, int] = {}
    shortest_ending: dict[str, int] = {}
    for token in longest_first(added):
        shortest_starting |= dict.fromkeys(_prefixes(token), len(token.encode()))
        shortest_ending |= dict.fromkeys(_suffixes(token), len(token.encode()))
    kept = []
    for literal in best_first:
        size, prefixes, suffixes = len(literal.encode()), list(_prefixes(literal)), list(_suffixes(literal))
        rivals = [*map(shortest_starting.get, suffixes), *map(shortest_ending.get, prefixes)]
        if any(rival and rival <= size for rival in rivals):
            continue
        if starts[size].isdisjoint(suffixes) and ends[size].isdisjoint(prefixes):
            kept.append(literal)
            starts[size].update(prefixes)
            ends[size].update(suffixes)
    return kept


@dataclass(frozen=True)
class _Example:
    text: str
    firm_edges: list[int]
    """Where an answer starts, and around a collator's marker. One crossing is too many."""
    value_edges: list[int]
    """The start and end of each protected value in an answer, in turn."""
    user_edges: list[int]


def as_literals(
    base: BaseBpe,
    boundaries: ForcedBoundaries,
    selection: Selection,
    documents: DocumentStore,
    markers: Sequence[str],
    min_documents: int,
) -> tuple[ForcedBoundaries, Selection]:
    """Keep the macros and the new decisions that can be literals. `markers` are the texts that a collator seeks."""
    sample, _ = documents.split(_SAMPLE_BYTES)
    gains = {new.token: new.gain for new in selection.new_tokens}
    macros = sorted(selection.macros, key=lambda text: (-gains[base.to_token_string(text)], text))
    least_uses = dict.fromkeys(sorted(boundaries.decisions), 0.0)
    least_uses |= dict.fromkeys(macros, min_documents * len(sample) / len(documents))
    known = base.index.keys() | set(selection.tokens)
    least_uses = {
        text: n
        for text, n in least_uses.items()
        if (token := base.to_token_string(text)) not in base.index and can_be_literal(text, token, known)
    }
    uses = _Chooser(base, boundaries, sample, markers).choose(least_uses)

    n_uses = {base.to_token_string(text): round(n * len(documents) / len(sample)) for text, n in uses.items()}
    dropped = set(map(base.to_token_string, macros)) - n_uses.keys() - base.index.keys()
    decisions = {
        text: context
        for text, context in boundaries.decisions.items()
        if text in uses or base.to_token_string(text) in base.index
    }
    return replace(boundaries, pattern="", decisions=decisions), replace(
        selection,
        tokens=[token for token in selection.tokens if token not in dropped],
        new_tokens=[
            replace(new, uses=n_uses.get(new.token, new.uses))
            for new in selection.new_tokens
            if new.token not in dropped
        ],
        macros=[text for text in macros if text in uses],
        literals=list(uses),
    )


class _Chooser:
    def __init__(
        self, base: BaseBpe, boundaries: ForcedBoundaries, documents: Iterable[Document], markers: Sequence[str]
    ) -> None:
        self._base, self._decisions = base, boundaries.decisions
        self._forced = regex.compile(boundaries.pattern or patterns.NEVER)
        self._markers, self._word_edge = regex.compile(trie(markers)), regex.compile(patterns.boundary(False))
        self._examples = [self._example(document.map(base.normalise)) for document in documents]

    def choose(self, least_uses: Mapping[str, float]) -> dict[str, int]:
        """The literals, with their uses.

        `least_uses` has the candidates, best first, each with the uses below which it would go untrained.
        """
        added, candidates = [token["content"] for token in self._base.added], list(least_uses)
        while True:
            literals = without_ties(candidates, added)
            uses, harms = self._count(longest_first([*literals, *added]))
            dropped = {text for text in literals if harms[text] > MAX_HARMFUL_SHARE * uses[text]}
            # A harmful literal may have been taking the places of those that look unused.
            dropped = dropped or {text for text in literals if uses[text] < least_uses[text]}
            if not dropped:
                return {text: uses[text] for text in literals}
            candidates = [text for text in candidates if text not in dropped]

    def _example(self, document: Document) -> _Example:
        text, answers = document.text, document.answers()
        cuts = [0, *(edge for found in self._base.added_pattern.finditer(text) for edge in found.span()), len(text)]
        values = [
            (start + found.start(), start + found.end())
            for start, end in zip(cuts[::2], cuts[1::2], strict=True)
            if any(first < end and start < last for first, last in answers)
            for found in self._forced.finditer(text[start:end])
        ]
        marks = [edge for found in self._markers.finditer(text) for edge in found.span()]
        return _Example(
            text,
            sorted([*(start for start, _ in answers), *marks]),
            [edge for span in values if any(first <= span[0] < last for first, last in answers) for edge in span],
            [edge for role, *span in document.spans() if role == "user" for edge in span],
        )

    def _count(self, ordered: Sequence[str]) -> tuple[Counter[str], dict[str, Any]]:
        uses, harms = Counter[str](), defaultdict[str, float](float)
        for example in self._examples:
            for start, literal in find_literals(example.text, ordered):
                uses[literal] += 1
                harms[literal] += self._harm(example, start, literal)
        return uses, harms

    def _harm(self, example: _Example, start: int, literal: str) -> float:
        end = start + len(literal)
        if _crosses(example.firm_edges, start, end):
            return float("inf")
        if _crosses(example.value_edges, start, end):
            return 1
        at = bisect_right(example.value_edges, start)
        in_value = at % 2 and example.value_edges[at - 1 : at + 1] != [start, end]
        if not (in_value or bisect_right(example.user_edges, start) % 2):
            return 0
        # This text varies, and the model reads it best in the base's tokens.
        return literal in self._decisions or not all(self._word_edge.match(example.text, i) for i in (start, end))


def _crosses(edges: list[int], start: int, end: int) -> bool:
    return bisect_right(edges, start) != bisect_right(edges, end - 1)
