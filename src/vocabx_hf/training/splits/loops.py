"""Show the model an answer that has begun to loop, and teach it the way out.

A pretrained model takes a repeat as a reason to repeat again, and right answers never show it otherwise. Macros make
it worse: a sentence is a few likely tokens, so greedy decoding comes round sooner. Here a stretch of the answer is
read several times. The first copy is not learnt. After each the label is how the answer really goes on, and within
the later ones it is the token that closes the answer. Some of these places are learnt.

A record of keys and short values, as most tool calls are, repeats itself and its prompt by design. Taught to leave any
repeat, a model copies those worse. So a record gets no loop, unless it holds a sentence or a list, which may run away.
"""

from __future__ import annotations

import random
from itertools import groupby

from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.splits.records import is_record
from vocabx_hf.training.splits.sequences import Resplit

LOOPED_EXAMPLES = 0.1
# The copies of a loop, together. That is two of a sentence, and it bounds what they cost.
MAX_COPIED_TOKENS = 48
# They are at most this many times the answer, too, so that a short answer stays cheap to train on.
_MAX_GROWTH = 2
# Long answers loop most, and take many labels to cure. On a short one, as many would outweigh its own, and the model
# would copy less well from its prompt. So a loop has a label for every so many of the answer's pieces.
_PIECES_A_LABEL = 3
# Fewer repeated tokens may be meant, as in a name or a list of zeros.
_MIN_LOOP_TOKENS = 8


def with_loop(example: Resplit, answer_start: int, pieces: Pieces, chance: random.Random) -> Resplit:
    """The example with a stretch of its last answer repeated, or as it is if the answer has no place for that."""
    ids, labels, sources = example
    closed = _closed_parts(example, answer_start, pieces)
    if not closed:
        return example
    (part,) = chance.choices(closed, list(map(len, closed)))
    spelt = {at: pieces.of_macros.get(ids[at], (ids[at],)) for at in part}
    texts = pieces.piece_texts(ids[part.start : part.stop])
    if is_record(texts) and not any(b"[" in text for text in texts):
        return example
    n_copied = min(MAX_COPIED_TOKENS, _MAX_GROWTH * len(part))

    # There is room for two copies or more. No stretch holds the part's first token, which opens it.
    stretches = [
        (first, end)
        for end in range(part.start + 2, part.stop + 1)
        for first in range(max(part.start + 1, end - n_copied // 2), end)
    ]
    # A real loop comes back to a word, and goes on from it as it did the first time.
    natural = [(first, end) for first, end in stretches if spelt[first - 1][-1] == spelt[end - 1][-1]]
    first, end = chance.choice(natural if natural and chance.random() < 0.5 else stretches)
    # Where the answer itself goes on with the stretch, there is no way out to learn.
    if labels[end] in (labels[first], -100):
        return example

    length = end - first
    n_copies = n_copied // length
    n_unlearnt = max(length, _MIN_LOOP_TOKENS)
    ways_out = dict.fromkeys(range(n_unlearnt, n_copies * length), labels[part[-1]])
    ways_out |= dict.fromkeys(range(length, n_copies * length, length), labels[end])
    n_labels = min(len(ways_out), len(texts) // _PIECES_A_LABEL)
    learnt = dict(chance.sample(list(ways_out.items()), n_labels))
    learnt[0] = labels[end]  # Nothing is repeated yet, and this is the answer's own label.
    looped = [learnt.get(at, -100) for at in range(n_copies * length)]
    return Resplit(
        ids[:end] + ids[first:end] * n_copies + ids[end:],
        labels[:end] + looped + labels[end:],
        sources[:end] + sources[first:end] * n_copies + sources[end:],
    )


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
