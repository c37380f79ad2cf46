"""Show the model an answer that has begun to loop, and teach it the way out.

A pretrained model takes a repeat as a reason to repeat again, and right answers never show it otherwise. Macros make
it worse: a sentence is a few likely tokens, so greedy decoding comes round sooner. Here a stretch of the answer is
read several times. The first copy is not learnt. After each the label is how the answer really goes on, and within
the later ones it is the token that closes the answer. Some of these places are learnt, and none
that would break the answer's syntax.

Taught to leave any repeat, a model copies from its prompt worse. So only an answer that may run away gets a loop.
"""

from __future__ import annotations

import json
import random
import re
from collections.abc import Collection
from itertools import groupby

from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.token_dropout.sequences import Resplit

LOOPED_EXAMPLES = 0.1
# The copies of a loop, together. That is two of a sentence, and it bounds what they cost.
MAX_COPIED_TOKENS = 48
# They are at most this many times the answer, too, so that a short answer stays cheap to train on.
_MAX_GROWTH = 2
# Long answers loop most, and take many labels to cure. On a short one, as many would outweigh its own, and the model
# would copy less well from its prompt. So a loop has a label for every so many of the answer's pieces.
_PIECES_A_LABEL = 3
# The share of its pieces that macros must save of prose. Where they saved 7%, loops had 4% more answers omit a value.
# Where they saved a third, they cost nothing.
_MIN_SAVED_SHARE = 0.2
# Fewer repeated tokens may be meant, as in a name or a list of zeros.
_MIN_LOOP_TOKENS = 8
SYNTAX = re.compile(rb'["{}\[\]<>]')
# A third or more of a call's pieces hold such a mark, and about a tenth of those of a grade with its reasoning.
_MIN_SYNTAX_SHARE = 0.2
# So many pieces with no such mark are a sentence. A date or a name takes about ten.
_SENTENCE_PIECES = 16
# Most stretches of a record would break it, so several are tried.
_N_TRIES = 20


def with_loop(example: Resplit, answer_start: int, pieces: Pieces, rng: random.Random) -> Resplit:
    """The example with a stretch of its last answer repeated, or as it is if the answer has no place for that."""
    closed = _closed_parts(example, answer_start, pieces)
    if not closed:
        return example
    (places,) = rng.choices(closed, list(map(len, closed)))
    part = _Part(example, places, pieces)
    stretch = part.chosen_stretch(rng) if part.may_run_away else None
    if not stretch:
        return example

    ids, labels, sources = example
    first, end = stretch
    n_copies = part.n_copied // (end - first)
    return Resplit(
        ids[:end] + ids[first:end] * n_copies + ids[end:],
        labels[:end] + part.labels_of_copies(first, end, n_copies, rng) + labels[end:],
        sources[:end] + sources[first:end] * n_copies + sources[end:],
    )


class _Part:
    """The text of an answer between two special tokens, in which a loop is made."""

    def __init__(self, example: Resplit, places: range, pieces: Pieces) -> None:
        self._ids, self._labels, _ = example
        self._places, self._pieces = places, pieces
        self._texts = pieces.piece_texts(self._ids[places.start : places.stop])
        self._is_record = _is_record(self._texts)
        self._form = self._form_of(self._ids[places.start : places.stop])
        self.n_copied = min(MAX_COPIED_TOKENS, _MAX_GROWTH * len(places))

    @property
    def may_run_away(self) -> bool:
        """A record, as most tool calls are, repeats itself and its prompt by design, and only a list in it has no end.

        Prose with few macros loops no sooner than it does in a plain fine-tune.
        """
        if self._is_record:
            return any(b"[" in text for text in self._texts)
        return len(self._texts) - len(self._places) >= _MIN_SAVED_SHARE * len(self._texts)

    def chosen_stretch(self, rng: random.Random) -> tuple[int, int] | None:
        """The first place and the end of a stretch that can be repeated, if one is found."""
        edges = self._edges()
        # There is room for two copies or more.
        stretches = [(first, end) for end in edges for first in range(end - self.n_copied // 2, end) if first in edges]
        if not stretches:
            return None
        # A real loop comes back to a word, and goes on from it as it did the first time.
        natural = [(first, end) for first, end in stretches if self._piece_before(first) == self._piece_before(end)]
        preferred = natural if natural and rng.random() < 0.5 else stretches
        tried = rng.choices(preferred, k=_N_TRIES)
        return next((stretch for stretch in tried if self._can_repeat(*stretch)), None)

    def labels_of_copies(self, first: int, end: int, n_copies: int, rng: random.Random) -> list[int]:
        """Some of the ways out of the loop. The other places are not learnt."""
        before, copies = self._ids[self._places.start : end], self._ids[first:end] * n_copies
        length, going_on, closing = end - first, self._labels[end], self._labels[self._places[-1]]
        late_places = list(range(max(length, _MIN_LOOP_TOKENS), len(copies)))
        if self._is_record:  # It is closed only between two entries.
            late_places = [at for at in late_places if copies[at] == copies[0]]
        ways_out = {at: closing for at in late_places if self._keeps_syntax([*before, *copies[:at], closing])}
        ways_out |= dict.fromkeys(range(length, len(copies), length), going_on)
        n_labels = min(len(ways_out), len(self._texts) // _PIECES_A_LABEL)
        learnt = dict(rng.sample(list(ways_out.items()), n_labels))
        learnt[0] = going_on  # Nothing is repeated yet, and this is the answer's own label.
        return [learnt.get(at, -100) for at in range(len(copies))]

    def _edges(self) -> Collection[int]:
        """Where a stretch may begin and end, in order. None holds the part's first token, which opens it."""
        if not self._is_record:
            return range(self._places.start + 1, self._places.stop + 1)
        # A record runs away by whole entries. A loop with an edge inside a value would teach it to cut values short.
        return [at for at in self._places[1:] if SYNTAX.search(self._pieces.bytes_of(self._ids[at]))]

    def _piece_before(self, at: int) -> int:
        token = self._ids[at - 1]
        return self._pieces.of_macros.get(token, (token,))[-1]

    def _can_repeat(self, first: int, end: int) -> bool:
        # Where the answer itself goes on with the stretch, there is no way out to learn.
        if self._labels[end] in (self._labels[first], -100):
            return False
        before, after = self._ids[self._places.start : end], self._ids[end : self._places.stop]
        # A stretch with one quotation mark would pass at an even number of copies.
        return all(self._keeps_syntax(before + n * self._ids[first:end] + after) for n in (1, 2))

    def _keeps_syntax(self, ids: list[int]) -> bool:
        """Whether these tokens are JSON if the part was, and close what it opens."""
        return self._form_of(ids) == self._form

    def _form_of(self, ids: list[int]) -> tuple[bool, bytes]:
        """Whether the text is JSON. If it is not, its quotes and brackets, which may be those of any other syntax."""
        text = b"".join(map(self._pieces.bytes_of, ids))
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False, b"".join(SYNTAX.findall(text))
        return True, b""


def _is_record(texts: list[bytes]) -> bool:
    """Whether an answer, given as its pieces, is keys and short values with no sentence among them."""
    is_mark = [bool(SYNTAX.search(text)) for text in texts]
    has_sentence = any(not marks and len(list(run)) >= _SENTENCE_PIECES for marks, run in groupby(is_mark))
    return sum(is_mark) >= _MIN_SYNTAX_SHARE * len(texts) and not has_sentence


def _closed_parts(example: Resplit, answer_start: int, pieces: Pieces) -> list[range]:
    """The places of the answer's text between its special tokens, as of a thought and of the reply.

    A text that was cut short has no token that closes it, and is left out.
    """
    ids, labels, sources = example

    def is_text(at: int) -> bool:
        return sources[at] >= answer_start and labels[at] >= 0 and ids[at] not in pieces.added

    runs = [list(run) for holds, run in groupby(range(len(ids)), is_text) if holds]
    parts = [range(run[0], run[-1] + 1) for run in runs if len(run) >= 2]
    return [part for part in parts if part.stop < len(ids) and ids[part.stop] in pieces.added]
