"""Split one example's text in another way, as prefills, guided decoding and other tools' converters do.

Only what the model reads changes. The label at each place is the longest token that starts there, so the model
learns to go back to its own tokens.

The model's own writing needs this too. If `. The` is a token, its tokenizer never puts ` The` after `.`, so a model
that writes `.` has all but ended its answer. Shown `.` and ` The` too, it can go on from a token that was too short.
"""

from __future__ import annotations

import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from vocabx_hf.tokenizer.pieces import Pieces, prefill_ends
from vocabx_hf.training.splits.records import is_record

# Of the examples, those whose answers have some macros cut. In those, the first macro is where a prefill ends.
CUT_EXAMPLES, CUT_FIRST_MACRO, CUT_OTHER_MACROS = 0.25, 0.6, 0.1
# Of the other macros, those that are read as a shorter token and the rest. At a half, both ways are learnt alike.
# A record's macros are left whole: shortened, Pythia-70m's exact match on JSON was a point lower, over two seeds.
SHORTENED_MACROS = 0.5
# A longer rest is fixed text, which a model does not stop short of, and which is costly to spell out.
_MAX_REST_TOKENS = 3


class Resplit(NamedTuple):
    ids: list[int]
    labels: list[int]
    sources: list[int]
    """For each new token, the place of the old one in which it starts."""


class Resplitter:
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._shortenings: dict[int, list[list[int]]] = {}

    def resplit(self, example: Resplit, start: int, strips: bool, chance: random.Random) -> Resplit:
        """The last answer is from `start`. With `strips`, all before is read as by a runtime without the macros."""
        ids, labels, _ = example
        parts: list[tuple[int, int, list[int] | None]] = []
        if strips:
            whole_words = chance.random() < 0.5  # Runtimes differ in this.
            for is_added, run in groupby(range(start), lambda at: ids[at] in self._pieces.added):
                places = list(run)
                if not is_added:
                    text = b"".join(self._pieces.bytes_of(ids[at]) for at in places)
                    parts.append((places[0], places[-1] + 1, self._pieces.stripped(text, whole_words)))

        cuts = chance.random() < CUT_EXAMPLES
        macros = [at for at in range(start, len(ids)) if ids[at] in self._pieces.of_macros]
        shortens = not is_record(self._pieces.piece_texts(ids[start:]))
        for at in macros:
            if cuts and chance.random() < (CUT_FIRST_MACRO if at == macros[0] else CUT_OTHER_MACROS):
                parts.append((at, at + 1, self._cut(ids[at], chance)))
            elif shortens and chance.random() < SHORTENED_MACROS:
                parts.append((at, at + 1, self._shortened(ids[at], chance)))
        return self._joined(ids, labels, [(first, end, new) for first, end, new in parts if new])

    def last_answer_start(self, ids: Sequence[int], labels: Sequence[int], chance: random.Random) -> int:
        """Where the prompts are in the loss too, the last special token before the end stands in for it."""
        starts = [at for at in range(2, len(ids)) if labels[at] >= 0 > labels[at - 1]]
        if starts or max(labels[:2]) < 0:
            return max(starts, default=len(ids))
        # An answer is followed by the token that ends it, and perhaps a line break.
        headers = [at + 1 for at in range(1, len(ids) - 3) if ids[at] in self._pieces.added]
        return max(headers, default=chance.randrange(len(ids)))

    def _cut(self, macro: int, chance: random.Random) -> list[int] | None:
        """Its start in pieces, and the rest as the model would then write it."""
        text = self._pieces.bytes_of(macro)
        end = chance.choice(prefill_ends(text))
        read = self._pieces.stripped(text[:end]) if chance.random() < 0.5 else self._pieces.own(text[:end])
        written = self._pieces.own(text[end:])
        return None if read is None or written is None else read + written

    def _shortened(self, macro: int, chance: random.Random) -> list[int] | None:
        """A shorter token that the model might write in its place, and the rest."""
        if macro not in self._shortenings:
            texts = self._pieces.piece_texts([macro])
            halves = ((b"".join(texts[:end]), b"".join(texts[end:])) for end in range(1, len(texts)))
            encoded = ((self._pieces.own(first), self._pieces.own(rest)) for first, rest in halves)
            self._shortenings[macro] = [
                first + rest
                for first, rest in encoded
                if first and rest and len(first) == 1 and len(rest) <= _MAX_REST_TOKENS
            ]
        return chance.choice(self._shortenings[macro] or [None])

    def _joined(self, ids: Sequence[int], labels: Sequence[int], parts: list[tuple[int, int, list[int]]]) -> Resplit:
        """`parts` gives, in order, the new ids for the old ones from `first` to `end`."""
        result, done = Resplit([], [], []), 0
        for first, end, new in [*parts, (len(ids), len(ids), [])]:
            result.ids.extend(ids[done:first])
            result.labels.extend(labels[done:first])
            result.sources.extend(range(done, first))
            done = end

            old_texts = [self._pieces.bytes_of(i) for i in ids[first:end]]
            old_starts = list(accumulate(map(len, old_texts), initial=0))
            new_starts = accumulate((len(self._pieces.bytes_of(i)) for i in new), initial=0)
            for i, offset in zip(new, new_starts, strict=False):
                number = min(bisect_right(old_starts, offset), len(old_texts)) - 1
                label = labels[first + number]
                if label >= 0 and offset > old_starts[number]:
                    rest = self._pieces.own(old_texts[number][offset - old_starts[number] :])
                    label = rest[0] if rest else i
                result.ids.append(i)
                result.labels.append(label)
                result.sources.append(first + number)
        return result
