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
    ids, labels, sources = example
    closed = _closed_parts(example, answer_start, pieces)
    if not closed:
        return example
    (part,) = rng.choices(closed, list(map(len, closed)))
    spelt = {at: pieces.of_macros.get(ids[at], (ids[at],)) for at in part}
    texts = pieces.piece_texts(ids[part.start : part.stop])
    if not _may_run_away(texts, len(part)):
        return example
    n_copied = min(MAX_COPIED_TOKENS, _MAX_GROWTH * len(part))
    # A record runs away by whole entries. A loop that began or ended inside a value would teach it to cut values short.
    is_record = _is_record(texts)
    marks = {at for at in part if SYNTAX.search(pieces.bytes_of(ids[at]))}

    # There is room for two copies or more. No stretch holds the part's first token, which opens it.
    stretches = [
        (first, end)
        for end in range(part.start + 2, part.stop + 1)
        for first in range(max(part.start + 1, end - n_copied // 2), end)
        if not is_record or {first, end} <= marks
    ]
    if not stretches:
        return example
    # A real loop comes back to a word, and goes on from it as it did the first time.
    natural = [(first, end) for first, end in stretches if spelt[first - 1][-1] == spelt[end - 1][-1]]
    preferred = natural if natural and rng.random() < 0.5 else stretches
    syntax = _Syntax(ids[part.start : part.stop], pieces)
    for first, end in rng.choices(preferred, k=_N_TRIES):
        before, stretch = ids[part.start : end], ids[first:end]
        # Where the answer itself goes on with the stretch, there is no way out to learn.
        has_way_out = labels[end] not in (labels[first], -100)
        # A stretch with one quotation mark would pass at an even number of copies.
        if has_way_out and all(syntax.holds_for(before + n * stretch + ids[end : part.stop]) for n in (1, 2)):
            break
    else:
        return example

    length = end - first
    n_copies = n_copied // length
    copies, closing = stretch * n_copies, labels[part[-1]]
    late_places = list(range(max(length, _MIN_LOOP_TOKENS), len(copies)))
    if is_record:  # It is closed only between two entries.
        late_places = [at for at in late_places if copies[at] == stretch[0]]
    ways_out = {at: closing for at in late_places if syntax.holds_for([*before, *copies[:at], closing])}
    ways_out |= dict.fromkeys(range(length, n_copies * length, length), labels[end])
    n_labels = min(len(ways_out), len(texts) // _PIECES_A_LABEL)
    learnt = dict(rng.sample(list(ways_out.items()), n_labels))
    learnt[0] = labels[end]  # Nothing is repeated yet, and this is the answer's own label.
    looped = [learnt.get(at, -100) for at in range(n_copies * length)]
    return Resplit(
        ids[:end] + copies + ids[end:],
        labels[:end] + looped + labels[end:],
        sources[:end] + sources[first:end] * n_copies + sources[end:],
    )


class _Syntax:
    """What a way out of a loop must keep of an answer: it is JSON if that was, and it closes what it opens."""

    def __init__(self, ids: list[int], pieces: Pieces) -> None:
        self._pieces = pieces
        self._form = self._form_of(ids)

    def holds_for(self, ids: list[int]) -> bool:
        return self._form_of(ids) == self._form

    def _form_of(self, ids: list[int]) -> tuple[bool, bytes]:
        """Whether the text is JSON. If it is not, its quotes and brackets, which may be those of any other syntax."""
        text = b"".join(map(self._pieces.bytes_of, ids))
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False, b"".join(SYNTAX.findall(text))
        return True, b""


def _may_run_away(texts: list[bytes], n_tokens: int) -> bool:
    """A record, as most tool calls are, repeats itself and its prompt by design, and only a list in it has no end.

    Prose with few macros loops no sooner than it does in a plain fine-tune.
    """
    if _is_record(texts):
        return any(b"[" in text for text in texts)
    return len(texts) - n_tokens >= _MIN_SAVED_SHARE * len(texts)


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
