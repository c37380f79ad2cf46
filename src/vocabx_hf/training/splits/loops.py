"""Show the model an answer that has begun to loop, and teach it the way out.

A pretrained model takes a repeat as a reason to repeat again, and right answers never show it otherwise. Macros make
it worse: a sentence is a few likely tokens, so greedy decoding comes round sooner. Here a stretch of the answer is
read several times. The first copy is not learnt. After each the label is how the answer really goes on, and within
the later ones it is the token that closes the answer.
"""

from __future__ import annotations

import random

from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.splits.sequences import Resplit

LOOPED_EXAMPLES = 0.1
# The copies of a loop, together. That is two of a sentence, and it bounds what they cost.
MAX_COPIED_TOKENS = 48
# Fewer repeated tokens may be meant, as in a name or a list of zeros.
_MIN_LOOP_TOKENS = 8


def with_loop(example: Resplit, answer_start: int, pieces: Pieces, chance: random.Random) -> Resplit:
    """The example with a stretch of its last answer repeated, or as it is if the answer has no place for that."""
    ids, labels, sources = example
    start = next((at for at, source in enumerate(sources) if source >= answer_start), len(ids))
    stop = next((at for at in range(start, len(ids)) if ids[at] in pieces.added or labels[at] < 0), len(ids) - 1)
    if stop - start < 2:
        return example

    last_pieces = {at: pieces.of_macros.get(ids[at], (ids[at],))[-1] for at in range(start, stop)}
    end = chance.randint(start + 2, stop)
    stretches = [(first, end) for first in range(max(start + 1, end - MAX_COPIED_TOKENS // 2), end)]
    # A real loop comes back to a word, and goes on from it as it did the first time.
    natural = [
        (first, end)
        for end in range(start + 2, stop + 1)
        for first in range(max(start + 1, end - MAX_COPIED_TOKENS // 2), end)
        if last_pieces[first - 1] == last_pieces[end - 1]
    ]
    first, end = chance.choice(natural if natural and chance.random() < 0.5 else stretches)
    # Where the answer itself goes on with the stretch, there is no way out to learn.
    if labels[end] in (labels[first], -100):
        return example

    length = end - first
    n_copies = MAX_COPIED_TOKENS // length
    n_unlearnt = max(length, _MIN_LOOP_TOKENS)
    looped = [-100 if at < n_unlearnt else labels[stop - 1] for at in range(n_copies * length)]
    looped[::length] = [labels[end]] * n_copies
    return Resplit(
        ids[:end] + ids[first:end] * n_copies + ids[end:],
        labels[:end] + looped + labels[end:],
        sources[:end] + sources[first:end] * n_copies + sources[end:],
    )
