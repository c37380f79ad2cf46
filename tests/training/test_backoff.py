"""Backoff labels some macros of prose as a shorter token and the rest, and never changes the text."""

import functools
import json
import random
from collections import Counter

import pytest
import toys
from hypothesis import given, strategies

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.labels import labelled_ids
from vocabx_hf.training.token_dropout.backoff import BACKED_OFF_MACROS, Backoff
from vocabx_hf.training.token_dropout.sequences import Resplit, Resplitter

OPENING = "the parser reads each option"
SENTENCES = [f"{OPENING} in a file", f"{OPENING} of the list"]
RECORDS = [json.dumps({"department_name": "list", "is_urgent": False})]


@functools.cache
def adapted(style):
    """The opening is a macro too, since many answers go on from it in a way of their own."""
    words = sorted({word for text in toys.prose() for word in text.split() if word.isalpha() and word.islower()})
    answers = 40 * (SENTENCES + RECORDS) + [f"{OPENING} {word}" for word in words[:60]]
    rows = [toys.chat(f"Go {i}.", answer) for i, answer in enumerate(answers)]
    tokenizer = VocabXTokenizerTrainer(toys.tokenizer(style), protect="none").train_from_iterator(rows)
    return tokenizer, Pieces(tokenizer)


def example_of(tokenizer, question, answer):
    ids, labels = labelled_ids(*toys.parsed([toys.chat(question, answer)]), tokenizer, Renderer(tokenizer))[1:]
    return Resplit(ids, labels, list(range(len(ids))))


def first_labels(answer):
    """How often each text is the answer's first label, in 2,000 draws."""
    tokenizer, pieces = adapted("qwen")
    example, backoff, rng = example_of(tokenizer, "Go.", answer), Backoff(pieces), random.Random(0)
    firsts = (next(label for label in backoff(example, rng).labels if label >= 0) for _ in range(2_000))
    return Counter(pieces.bytes_of(first).decode() for first in firsts)


def test_a_macro_gives_its_share_to_its_longest_start_and_that_to_its_own():
    counts = first_labels(SENTENCES[0])
    whole, start, word = sorted(counts, key=len, reverse=True)
    assert (whole, start) == (SENTENCES[0], OPENING) and "the".startswith(word)
    assert counts[whole] / 2_000 == pytest.approx(1 - BACKED_OFF_MACROS, abs=0.03)
    assert counts[word] / 2_000 == pytest.approx(BACKED_OFF_MACROS**2, abs=0.015)


def test_keys_and_brackets_stay_whole():
    assert first_labels(RECORDS[0]) == {RECORDS[0]: 2_000}


@pytest.mark.parametrize("style", toys.STYLES)
@given(
    seed=strategies.integers(0, 10_000), parts=strategies.lists(strategies.sampled_from([*SENTENCES, *toys.AWKWARD]))
)
def test_the_text_and_the_prompts_ids_stay_and_token_dropout_keeps_the_places(style, seed, parts):
    (tokenizer, pieces), rng = adapted(style), random.Random(seed)
    old = example_of(tokenizer, SENTENCES[1], "\n".join([SENTENCES[0], *parts]))
    start = [label >= 0 for label in old.labels].index(True)
    new = Backoff(pieces)(old, rng)
    assert new.ids[:start] == old.ids[:start]
    assert new.labels == [i if old.labels[at] >= 0 else -100 for i, at in zip(new.ids, new.sources, strict=True)]
    for each in (new, Resplitter(pieces).resplit(new, start, False, rng)):
        for at, i in enumerate(old.ids):
            spelling = [part for part, source in zip(each.ids, each.sources, strict=True) if source == at]
            assert b"".join(map(pieces.bytes_of, spelling)) == pieces.bytes_of(i)
