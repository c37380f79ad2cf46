"""Split one example's text in another way, as prefills, guided decoding and other tools' converters do.

Only what the model reads changes. The label at each place is the longest token that starts there, so the model
learns to go back to its own tokens.
"""

from __future__ import annotations

import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from vocabx_hf.tokenizer.pieces import Pieces, prefill_ends

# The examples whose answers have some macros cut. Most stay whole, since most requests have no prefill.
CUT_EXAMPLES = 0.25
# In those, the first macro is where a prefill ends.
CUT_FIRST_MACRO = 0.6
# A grammar may cut any of the others.
CUT_OTHER_MACROS = 0.1
# Most prefills end after a word or a mark. This share may end after any character, as a text that is half typed does.
_CUT_ANYWHERE = 0.5


class Resplit(NamedTuple):
    ids: list[int]
    labels: list[int]
    sources: list[int]
    """For each new token, the place of the old one in which it starts."""


class Resplitter:
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def resplit(self, example: Resplit, start: int, strips: bool, rng: random.Random) -> Resplit:
        """The last answer is from `start`. With `strips`, all before is read as by a runtime without the macros."""
        ids = example.ids
        parts: list[tuple[int, int, list[int] | None]] = []
        if strips:
            whole_words = rng.random() < 0.5  # Runtimes differ in this.
            for is_added, run in groupby(range(start), lambda at: ids[at] in self._pieces.added):
                places = list(run)
                if not is_added:
                    text = b"".join(self._pieces.bytes_of(ids[at]) for at in places)
                    parts.append((places[0], places[-1] + 1, self._pieces.stripped(text, whole_words)))

        if rng.random() < CUT_EXAMPLES:
            macros = [at for at in range(start, len(ids)) if ids[at] in self._pieces.of_macros]
            for at in macros:
                if rng.random() < (CUT_FIRST_MACRO if at == macros[0] else CUT_OTHER_MACROS):
                    anywhere = at == macros[0] and rng.random() < _CUT_ANYWHERE
                    parts.append((at, at + 1, self._cut(ids[at], anywhere, rng)))
        return self._joined(example, [(first, end, new) for first, end, new in parts if new])

    def last_answer_start(self, ids: Sequence[int], labels: Sequence[int], rng: random.Random) -> int:
        """Where the prompts are in the loss too, the last special token before the end stands in for it."""
        starts = [at for at in range(2, len(ids)) if labels[at] >= 0 > labels[at - 1]]
        if starts or max(labels[:2]) < 0:
            return max(starts, default=len(ids))
        # An answer is followed by the token that ends it, and perhaps a line break.
        headers = [at + 1 for at in range(1, len(ids) - 3) if ids[at] in self._pieces.added]
        return max(headers, default=rng.randrange(len(ids)))

    def _cut(self, macro: int, anywhere: bool, rng: random.Random) -> list[int] | None:
        """Its start in pieces, and the rest as the model would then write it."""
        text = self._pieces.bytes_of(macro)
        end = rng.choice(_character_ends(text) if anywhere else prefill_ends(text))
        read = self._pieces.stripped(text[:end]) if rng.random() < 0.5 else self._pieces.own(text[:end])
        written = self._pieces.own(text[end:])
        return None if read is None or written is None else read + written

    def _joined(self, example: Resplit, parts: list[tuple[int, int, list[int]]]) -> Resplit:
        """`parts` gives, in order, the new ids for the old ones from `first` to `end`."""
        ids, labels, sources = example
        result, done = Resplit([], [], []), 0
        for first, end, new in [*parts, (len(ids), len(ids), [])]:
            result.ids.extend(ids[done:first])
            result.labels.extend(labels[done:first])
            result.sources.extend(sources[done:first])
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
                result.sources.append(sources[first + number])
        return result


def _character_ends(text: bytes) -> list[int]:
    """In UTF-8, a byte of the form 10xxxxxx goes on with the character before it."""
    return [at for at in range(1, len(text)) if text[at] >> 6 != 0b10] + [len(text)]
