"""Fit what each kind of token costs on an engine, at one batch size."""

import math
import random
import sys
from typing import Any

import numpy as np

from vocabx_hf.measure.backends import Backend, Batch, Request

_WORDS = ("time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school")
_LONG_ANSWER = 24
_N_REQUESTS = 4
# Fewer words would sometimes repeat an earlier probe.
_SHORT_WORDS = 16
# A long probe must fill a cache's block of 128 tokens.
_MIN_LONG_WORDS = 132
# In a whole batch.
_MAX_PROBE_TOKENS = 8_192
# Words differ in length, so a probe aims below the room that there is.
_FILLED_ROOM = 0.75
# At three times a short prompt's time, 3% of noise in the two moves the price by about 5%.
_CLEAR_RATIO = 3


def probe(batch_size: int, n_words: int, n_generated: int) -> list[Request]:
    """Prompts that no cache has seen, in this run or an earlier one, with answers of a set length."""
    prompts = (" ".join(random.SystemRandom().choices(_WORDS, k=n_words)) for _ in range(batch_size))
    return [Request(prompt, False, n_generated, forced=True) for prompt in prompts]


def longest_probe(n_prompt_tokens: int, batch_size: int) -> int:
    """The most tokens that a probe and its answer take."""
    return max(min(n_prompt_tokens, 1024), _MAX_PROBE_TOKENS // batch_size, 2 * _MIN_LONG_WORDS) + _LONG_ANSWER


def fit_seconds(
    backend: Backend, batch_size: int, n_prompt_tokens: int, context: int | None = None
) -> dict[str, Any] | None:
    """Seconds for a prompt token, a cached one, an answer token and a row of the head; None if no fit is possible.

    Time is taken as a constant for the batch, plus a price for each prompt and answer token. A cached token's price
    is what is left of a prompt's when it is sent a second time. `context` is the most tokens that the model reads.
    """
    room = min(longest_probe(n_prompt_tokens, batch_size), context or sys.maxsize) - _LONG_ANSWER
    n_long = _n_long_words(backend, batch_size, min(n_prompt_tokens, 1024), room)
    fresh, repeated = [], []
    for _ in range(max(math.ceil(_N_REQUESTS / batch_size), 2)):
        long = probe(batch_size, n_long, 1)
        fresh.append(backend.run(long))
        fresh += [backend.run(probe(batch_size, _SHORT_WORDS, n_generated)) for n_generated in (1, _LONG_ANSWER)]
        repeated.append(backend.run(long))
    if any(map(_has_failed, fresh + repeated)):
        return None

    # Noise grows with a batch's time, so it is the relative errors that are made small.
    rows = [np.array([1, *_counts(batch)]) / batch.seconds for batch in fresh]
    (constant, prompt, answer), *_ = np.linalg.lstsq(rows, np.ones(len(rows)))
    if prompt <= 0 or answer <= 0:
        return None
    n_prompt, n_generated = np.sum([_counts(batch) for batch in repeated], axis=0)
    cached = (sum(batch.seconds - constant for batch in repeated) - answer * n_generated) / n_prompt
    return {
        "prompt_token": float(prompt),
        "cached_prompt_token": float(np.clip(cached, 0, prompt)),
        "answer_token": float(answer),
        "head_row": backend.head_row_seconds(batch_size),
    }


def _n_long_words(backend: Backend, batch_size: int, n_usual: int, room: int) -> int:
    """On a GPU a short prompt costs one step, whatever its length. So the probe grows until its own cost shows."""
    short = backend.run(probe(batch_size, _SHORT_WORDS, 1))
    tokens_per_word = max(_counts(short)[0] / batch_size / _SHORT_WORDS, 1)
    most = max(int(_FILLED_ROOM * room / tokens_per_word), 2 * _SHORT_WORDS)
    n_words = min(max(n_usual, _MIN_LONG_WORDS), most)
    while n_words < most:
        long = backend.run(probe(batch_size, n_words, 1))
        if _has_failed(long):  # A server may read less than its model can.
            return n_words // 2
        if long.seconds >= _CLEAR_RATIO * short.seconds:
            break
        n_words = min(2 * n_words, most)
    return n_words


def _has_failed(batch: Batch) -> bool:
    return any(completion.outcome == "failed" for completion in batch.completions)


def _counts(batch: Batch) -> tuple[int, int]:
    return sum(c.n_prompt_tokens for c in batch.completions), sum(c.n_generated_tokens for c in batch.completions)
