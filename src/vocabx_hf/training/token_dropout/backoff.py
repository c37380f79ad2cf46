"""Teach a model to write a macro only when it is sure of all of it, and otherwise the macro's start.

A macro that is wrong in its last word garbles a sentence, while a shorter token costs one step. The loss knows no such
difference. And macros with one start share that start's probability, so greedy decoding can pass over all of them.
So some macros are labelled as their start and their rest, which gives each start a share of all that begins with it.
"""

from __future__ import annotations

import random
from functools import cache

from vocabx_hf.tokenizer.pieces import Pieces, prefill_ends
from vocabx_hf.training.token_dropout.loops import SYNTAX
from vocabx_hf.training.token_dropout.sequences import Resplit

# On validation data, this halved the answers that depart from the control's, for a point of the saving.
# Twice as much cured no more, and cost three points.
BACKED_OFF_MACROS = 0.125


class Backoff:
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._parts = cache(self._start_and_rest)

    def __call__(self, example: Resplit, rng: random.Random) -> Resplit:
        """The example with some of its labelled macros in shorter tokens."""
        result = Resplit([], [], [])
        for i, label, source in zip(*example, strict=True):
            ids = self._spelling(i, rng) if label >= 0 else [i]
            result.ids.extend(ids)
            result.labels.extend(ids if label >= 0 else [label])
            result.sources.extend([source] * len(ids))
        return result

    def _spelling(self, i: int, rng: random.Random) -> list[int]:
        parts = self._parts(i)
        if not parts or rng.random() >= BACKED_OFF_MACROS:
            return [i]
        return [each for part in parts for each in self._spelling(part, rng)]

    def _start_and_rest(self, i: int) -> list[int]:
        """The longest start that is a token, or else the first word, and then the rest. Empty if it stays whole."""
        if i not in self._pieces.of_macros:
            return []
        text = self._pieces.bytes_of(i)
        starts = {end: ids for end in prefill_ends(text)[:-1] if (ids := self._pieces.own(text[:end]))}
        if not starts:
            return []
        end = max((end for end, ids in starts.items() if len(ids) == 1), default=min(starts))
        # The keys and brackets around the prose are never in doubt.
        rest = None if SYNTAX.search(text[end:]) else self._pieces.own(text[end:])
        return starts[end] + rest if rest else []
