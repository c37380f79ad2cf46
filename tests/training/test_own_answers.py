"""The model's wording is taken only where all that is true in the given answer is still there."""

import itertools
import json
import random

import pytest
import toys

from vocabx_hf import VocabXConfig
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.training.labels import tokenize_examples
from vocabx_hf.training.stages.answerer import Prompt
from vocabx_hf.training.stages.engines import Written
from vocabx_hf.training.stages.own_answers import AnswerRewriter
from vocabx_hf.training.stages.plan import protections_of
from vocabx_hf.vocabulary.learner import BaseModel

WORDS = ["parser", "value", "option", "string", "help", "action", "file", "list", "usage", "error", "default", "group"]
OWN = "It reads well and there is nothing in it that anyone would want to change"


def prose(i):
    rng = random.Random(i)
    return (
        " ".join([*("".join(rng.choices("aeioubdklmnrst", k=5)) for _ in range(9)), *rng.sample(WORDS, 3)]) + " for us"
    )


class Scripted:
    """Stands for a model. `write` takes the prefill, and returns the whole answer."""

    def __init__(self, write, stops=True):
        self.tokenizer, self._write, self._stops = toys.tokenizer(), write, stops
        self.renderer = Renderer(self.tokenizer)

    def answer(self, prompts, limit, seed=0):
        written = [Written(self._write(prompt.prefill), self._stops) for prompt in prompts]
        assert all(text.startswith(prompt.prefill) for (text, _), prompt in zip(written, prompts, strict=True))
        return written


def rewrite(rows, write, prompts=(), **keywords):
    model, examples = Scripted(write, **keywords), toys.parsed(rows)
    protections = protections_of(examples, BaseModel.load(model.tokenizer), VocabXConfig())
    own = AnswerRewriter(model, protections, 1024).rewrite(examples, prompts)
    answers = [[each["content"] for each in chat.messages if each["role"] == "assistant"] for chat in own.examples]
    return own, answers


def test_the_model_explains_the_datas_labels_and_not_its_own():
    def graded(i):
        return {"grade": ("pass", "fail")[i % 2], "why": prose(i), "tone": ("warm", "cold")[i // 2 % 2]}

    def write(prefill):
        grade, tone = "fail" if "fail" in prefill else "pass", "cold" if "cold" in prefill else "warm"
        return json.dumps({"grade": grade, "why": OWN, "tone": tone})

    _, answers = rewrite([toys.chat(f"Essay {i}", json.dumps(graded(i))) for i in range(80)], write)
    assert [json.loads(answer) for (answer,) in answers] == [graded(i) | {"why": OWN} for i in range(80)]


@pytest.mark.parametrize(
    ("written", "stops", "is_taken"),
    [
        (f"{OWN}, Maria, for box 77. That makes 42.", True, True),
        (f"{OWN}, Maria, for box 77. That makes 42.", False, False),
        (f"{OWN}, Maria, for box 77. That makes 43.", True, False),
        (f"{OWN}, Maria, for 42. That is box 77.", True, False),
        (f"{OWN}, Maria, for the box. That makes 42.", True, False),
        (f"{OWN}, Maria, for box 77 in Lisbon. That makes 42.", True, False),
        (f"{OWN}, Maria, for box 77. {OWN}. That makes 42.", True, False),
    ],
    ids=["faithful", "runs away", "wrong result", "result moved", "drops a value", "invents a name", "repeats"],
)
def test_an_answer_that_is_not_faithful_stays_as_the_data_has_it(written, stops, is_taken):
    rows = [
        toys.chat(f"Maria asks about box 77, {'!' * i}", f"{prose(i)}, Maria, for box 77. That makes 42.")
        for i in range(30)
    ]
    own, answers = rewrite(rows, lambda prefill: written if written.startswith(prefill) else prefill, stops=stops)
    assert answers == [[written if is_taken else row["messages"][-1]["content"]] for row in rows]
    assert (own.n_own, own.n_given) == ((30, 0) if is_taken else (0, 30))


def test_an_example_without_a_faithful_answer_is_left_out_unless_its_label_would_go_with_it():
    def write(prefill):
        grade = next(each for each in ("pass", "fail", "void") if each in prefill)
        is_faithful = grade != "void" and next(turns) % 4
        return json.dumps({"grade": grade, "why": OWN if is_faithful else f"{OWN}. {OWN}"})

    turns, grades = itertools.count(), ["pass", "pass", "pass", "fail", "fail", "void"] * 20
    given = [json.dumps({"grade": grade, "why": prose(i)}) for i, grade in enumerate(grades)]
    own, answers = rewrite([toys.chat(f"Essay {i}", answer) for i, answer in enumerate(given)], write)
    assert (own.n_own, own.n_given, own.n_left_out, own.are_enough) == (75, 20, 25, True)
    assert [answer for (answer,) in answers if OWN not in answer] == [answer for answer in given if "void" in answer]


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize("label_leads", [True, False])
def test_an_example_that_is_left_out_still_teaches_the_label_that_leads_and_nothing_after(style, label_leads):
    def graded(grade, why):
        return json.dumps({"grade": grade, "why": why} if label_leads else {"why": why, "grade": grade})

    def write(prefill):
        number = next(numbers)
        return graded(grades[number], OWN if number % 3 else f"{OWN}. {OWN}")

    numbers, grades = itertools.count(), ["pass", "fail"] * 30
    own, _ = rewrite([toys.chat(f"Essay {i}", graded(grade, prose(i))) for i, grade in enumerate(grades)], write)
    assert own.n_left_out == 20
    assert len(own.reminders) == 20 * label_leads

    tokenizer = toys.tokenizer(style)
    rows = tokenize_examples(own.reminders, tokenizer, 1024) if label_leads else []
    for row, grade in zip(rows, grades[::3], strict=label_leads):
        learnt = tokenizer.decode([label for label in row["labels"] if label >= 0])
        opening = f'{{"grade": "{grade}", "why": "'
        assert learnt.lstrip().startswith(opening) and "well" not in learnt
        assert row["input_ids"][-1] not in tokenizer.added_tokens_decoder


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize(("own_prose", "n_reminders"), [(OWN, 10), (f'{OWN} "at all"', 0)])
def test_an_escape_that_the_own_answer_lacks_is_learnt_from_the_given_one_without_its_words(
    style, own_prose, n_reminders
):
    given = [prose(i) + ' to call "done" now' * (i % 4 == 0) for i in range(40)]
    rows = [toys.chat(f'Essay "{i}"', json.dumps({"why": why})) for i, why in enumerate(given)]
    own, answers = rewrite(rows, lambda _: json.dumps({"why": own_prose}))
    assert answers == [[json.dumps({"why": own_prose})]] * 40
    assert len(own.reminders) == n_reminders

    tokenizer = toys.tokenizer(style)
    for reminder in own.reminders:
        (row,) = tokenize_examples([reminder], tokenizer, 1024)
        assert tokenizer.decode([label for label in row["labels"] if label >= 0]).replace(" ", "") == r"\"\""
        assert tokenizer.decode(row["input_ids"]).endswith(r"to call \"done\"")


def test_a_backslash_outside_json_is_no_escape():
    rows = [toys.chat(f"Essay {i}", f"{prose(i)} in \\emph form") for i in range(40)]
    own, _ = rewrite(rows, lambda _: OWN)
    assert (own.n_own, own.reminders) == (40, [])


@pytest.mark.parametrize(("some_repeat", "n_short"), [(False, 40), (True, 20)])
def test_short_answers_go_only_to_make_up_for_the_long_ones_that_were_refused(some_repeat, n_short):
    short = "It reads well enough"
    long = f"{OWN} at all"
    refused = f"{short} {short}".ljust(len(long), "!")
    written = iter([short] * 40 + [long] * 40 + [refused if some_repeat else long] * 40)
    _, answers = rewrite([toys.chat(f"Essay {i}", prose(i)) for i in range(120)], lambda _: next(written))
    assert answers.count([short]) in (n_short, n_short + 1)


def test_each_turn_is_reworded_and_a_call_is_kept():
    calls = [{"type": "function", "function": {"name": "look", "arguments": {"shelf": 2}}}]
    rows = [toys.chat(f"Item {i}?", prose(i)) for i in range(30)]
    for i, row in enumerate(rows):
        row["messages"] += toys.chat("And then?", prose(i + 40), None)["messages"]
        row["messages"] += [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": prose(i), "tool_calls": calls},
        ]
    own, answers = rewrite(rows, lambda prefill: OWN)
    assert answers == [[OWN, OWN, prose(i)] for i in range(30)]
    assert own.examples[0].to_row()["messages"][-1]["tool_calls"][0]["function"] == calls[0]["function"]


@pytest.mark.parametrize("closes", [True, False])
def test_a_thinking_block_must_be_closed(closes):
    rows = [toys.chat(f"Item {i}?", f"<think>\n{prose(i)}\n</think>\n\n{prose(i + 40)}") for i in range(30)]
    own, _ = rewrite(rows, lambda _: f"<think>\n{OWN}\n{'</think>' * closes}\n\nSo we can all leave the text as it is")
    assert own.n_own == 30 * closes


def test_more_prompts_are_answered_less_those_that_repeat():
    written = iter([OWN, f"{OWN}. {OWN}", OWN])
    prompts = [Prompt(each.unanswered()) for each in toys.parsed([toys.chat(f"Log {i}", "?") for i in range(3)])]
    assert rewrite([], lambda _: next(written), prompts)[1] == [[OWN], [OWN]]
