"""A verdict at either end of an answer is one token. What only looks like one is left alone."""

import random
import re

import pytest
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.tokenizer.checks import split_text

WORDS = ["parser", "value", "option", "string", "help", "action", "file", "list", "usage", "error", "default", "group"]
INTENTS = [
    f"{verb}_{noun}" for verb in ("OPEN", "CLOSE", "FIND", "MOVE") for noun in ("DOOR", "TICKET", "NOTE", "SONG")
]


def words(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, 7)))


def learn(answers, prompts=None, **options):
    prompts = prompts or [f"Check form {i}." for i in range(len(answers))]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), **options)
    new = trainer.train_from_iterator(list(map(toys.chat, prompts, answers)))
    return new, [key for key in trainer.report.protected["keys"] if key["kind"] == "decision"]


VERDICTS = {
    "codes": (["valid", "invalid"], lambda label, rng: label + f"\nE{rng.randint(1, 9)}" * (label != "valid")),
    "before prose": (["Approved", "Declined"], lambda label, rng: f"{label}. The {words(rng)} was read."),
    "after prose": (["Approved", "Declined"], lambda label, rng: f"The {words(rng)} was read. [[{label}]]"),
    "many, in brackets": (INTENTS, lambda label, rng: f"(DO:{label} {words(rng)} )"),
}  # fmt: skip


@pytest.mark.parametrize("name", VERDICTS)
def test_a_verdict_is_one_token_whatever_stands_beside_it(name):
    rng, (labels, write) = random.Random(0), VERDICTS[name]
    new, _ = learn([write(label, rng) for label in rng.choices(labels, k=400)])
    for label in labels:
        holding = {piece for _ in range(9) for piece in split_text(new, write(label, rng)) if piece.endswith(label)}
        assert len(holding) == 1
        assert all(any(piece in holding for piece in split_text(new, write(label, rng))) for _ in range(9))


@pytest.mark.parametrize(("disabled", "n_found"), [([], 2), (["choices"], 1)])
def test_without_the_search_only_a_key_of_a_known_format_is_a_decision(disabled, n_found):
    rng = random.Random(0)
    verdicts, sizes = ["Approved", "Declined"], ["small", "large"]
    answers = [
        f"{rng.choice(verdicts)}. The {words(rng)} was read. <size>{rng.choice(sizes)}</size>" for _ in range(400)
    ]
    keys = [key["key"] for key in learn(answers, disabled_rules=disabled)[1]]
    assert len(keys) == n_found and "size" in keys


NO_DECISIONS = {
    "list numbers": lambda rng: "\n".join(f"({k}) {words(rng)}" for k in range(1, rng.randint(3, 5))),
    "headings": lambda rng: "\n".join(f"## {title}\n{words(rng)}" for title in ("Summary", "Causes", "Steps")),
    "articles": lambda rng: f"We looked at {rng.choice(['the', 'your'])} {words(rng)} and found it sound.",
}


@pytest.mark.parametrize("name", NO_DECISIONS)
def test_list_numbers_headings_and_words_of_prose_are_no_decisions(name):
    rng = random.Random(0)
    assert learn([NO_DECISIONS[name](rng) for _ in range(300)])[1] == []


@pytest.mark.parametrize("ending", ["\n==> {}", "\n#### {}", " So it is [[{}]]", "\n{}"])
def test_a_computed_result_is_never_fused_however_common(ending):
    rng = random.Random(0)
    pairs = [(rng.randint(2, 6), rng.randint(2, 6 if i % 3 else 90)) for i in range(600)]
    answers = [f"We multiply the boxes by the {rng.choice(WORDS)}." + ending.format(a * b) for a, b in pairs]
    new, _ = learn(answers, [f"Batch {i}: {a} boxes hold {b} each." for i, (a, b) in enumerate(pairs)])
    assert all(piece.isdigit() for each in answers[:50] for piece in split_text(new, each) if re.search(r"\d", piece))


@pytest.mark.parametrize(
    ("place", "form"), [("(start)", "{0} {1}"), ("(end)", "{1} {0}"), ("It was ", "{1} It was {0}. {1}")]
)
def test_protect_names_a_place_that_has_no_key(place, form):
    rng, labels = random.Random(0), ["Overjoyed", "Indifferentish"]
    answers = [form.format(rng.choice(labels), words(rng)) for _ in range(60)]
    new, (key,) = learn(answers, preset="max", protect={place: "decision"})
    assert [value.strip() for value in key["values"]] == sorted(labels)
    assert all(set(map(str.strip, split_text(new, answer))) & set(labels) for answer in answers)
