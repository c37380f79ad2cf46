"""Only prose may be reworded. Each case has an answer that must be taken, and one that differs in a fact."""

import json
import random

import pytest
import toys
from test_own_answers import OWN, prose, rewrite

from vocabx_hf import VocabXConfig
from vocabx_hf.training.stages.faithfulness import Faithfulness
from vocabx_hf.training.stages.plan import protections_of
from vocabx_hf.vocabulary.learner import BaseModel

N_ROWS = 60


def word(i):
    return "".join(random.Random(i).choices("aeioubdklmnrst", k=8))


def han(i, n):
    return "".join(chr(0x4E00 + each) for each in random.Random(i).sample(range(20_000), n))


def thought(text, answer):
    return f"<think>\n{text}.\n</think>\n\n{answer}"


def sum_of(text, i, result):
    return f"{text}. We take {i + 10} from {2 * i + 20}. {result}"


# Each gives an answer from its prose, the number of its row, and whether it is the true one.
CASES = {
    "a label after thinking": lambda text, i, true: thought(text, ("yes", "no")[(i + true) % 2]),
    "a label in a sentence": lambda text, i, true: (
        f"{text}. On the whole I find the essay {('weak', 'strong')[(i + true) % 2]} for a pupil of that age."
    ),
    "a word after thinking": lambda text, i, true: thought(text, word(i + true)),
    "a call after thinking": lambda text, i, true: thought(text, f'[weather(city="{word(i + true)}")]'),
    "SQL after thinking": lambda text, i, true: thought(text, f"SELECT {word(i)} FROM t WHERE a {'<>'[true]} b"),
    "fenced code": lambda text, i, true: f"{text}.\n```\n# {('Drop', 'Keep')[true]} all of the rows.\n{word(i)}()\n```",
    "code without a fence": lambda text, i, true: f"{text}.\nreturn {('min', 'max')[true]}({word(i)})\nThat is all.",
    "code in a sentence": lambda text, i, true: f"{text}, so run `{word(i + true)}` for it.",
    "code in JSON": lambda text, i, true: json.dumps({"how": f"{text}.\nreturn {word(i + true)}()"}),
    "numbers in a list": lambda text, i, true: json.dumps({"why": text, "box": [i, 500][:: 1 if true else -1]}),
    "an address": lambda text, i, true: f"{text}, so write to {word(i + true)}@example.com for it.",
    "a link": lambda text, i, true: f"{text}, so see https://example.com/{word(i + true)} for it.",
    "a name that starts a sentence": lambda text, i, true: f"{word(i + true).title()} wrote it, {text.lower()}.",
    "a result that the prompt has": lambda text, i, true: sum_of(text, i, f"It is {i + 10 if true else 2 * i + 20}."),
    "a sign": lambda text, i, true: sum_of(text, i, f"It falls by {'-' * true}{i + 10} degrees."),
    "a sign in Japanese": lambda text, i, true: f"{text}. 答えは{'-' * true}{i + 100}です。",
    "one of two results": lambda text, i, true: f"{text}. The roots are {'-' * true}3 and {i + 200}.",
    "a boxed result": lambda text, i, true: (
        rf"{text}, so it is $\boxed{{{'-' * true}\frac{{3}}{{{i + 200}}}}}$ in all."
    ),
    "an option": lambda text, i, true: f"{text}, so {word(i)} {'ABCD'[(i + true) % 4]} {word(-i - 99)} it.",
    "a comparison": lambda text, i, true: thought(text, f"SELECT {word(i)} FROM t WHERE a * 2 {'<>'[true]}= 100"),
    "a query in lower case": lambda text, i, true: thought(text, f"select {word(i)} from t order by {'ab'[true]}"),
    "added code": lambda text, i, true: f"{text}." + "\nrm -rf build" * (not true),
    "a link after Japanese": lambda text, i, true: f"{text}. 詳しくはhttps://{word(i + true)}.example/a",
    "a result far from the end": lambda text, i, true: (
        f"{text} {300 if true else 700}. She keeps {700 if true else 300} of them for her little brother to play with."
    ),
}


@pytest.mark.parametrize("is_true", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_taken_only_with_the_datas_facts(case, is_true):
    given = [CASES[case](prose(i), i, True) for i in range(N_ROWS)]
    written = [CASES[case](OWN, i, is_true) for i in range(N_ROWS)]
    rows = [toys.chat(f"She has {2 * i + 20} and gives {i + 10}.", text) for i, text in enumerate(given)]
    remaining = iter(written)
    _, answers = rewrite(rows, lambda _: next(remaining))
    assert [answer for (answer,) in answers] == (written if is_true else given)


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("## What to do\n- Check the plan", "## Next steps\n- Check your plan"),
        ("1. **Check it** and then go on", "1. **Check it** and then carry on"),
        ("Use `sort` here, as `sort` is **stable**.[doc3]", "Use the **stable** `sort`.[doc3]"),
        (r"$2 \times 50 = 100$", r"$50 \times 2 = 100$"),
        ("Dividing both sides by 4, we get c = 30.", "We divide by 4 and get c = 30."),
        ("Autre chose ?", "Autre question ?"),
        ("Lamentamos mucho lo que ha pasado.", "Gracias por decirnos lo que ha pasado."),
        ("It leaves at 3:30 and costs $77.", "It costs $77 and leaves at 3:30."),
        ("詳しくはhelp@example.comまで。", "ご質問はhelp@example.comまで。"),
    ],
)
def test_writing_that_is_no_plain_sentence_may_be_reworded_too(given, written):
    faithful = f"{OWN}.\n{written}"
    answers = [f"{prose(i)}.\n{given}" if i % 3 else f"Gracias {prose(i)}." for i in range(N_ROWS)]
    examples = toys.parsed([toys.chat("At 3:30, for $77?", answer) for answer in answers])
    protections = protections_of(examples, BaseModel.load(toys.tokenizer()), VocabXConfig())
    faithfulness = Faithfulness(protections, [("At 3:30, for $77?", answer) for answer in answers])
    assert faithfulness.holds(faithful, "At 3:30, for $77?", answers[1])


def test_the_model_is_given_the_code_that_it_then_explains():
    queries = [f"SELECT {word(i)} FROM t WHERE a > b\n" for i in range(N_ROWS)]
    rows = [toys.chat(f"Query {i}", f"{query}{prose(i)}.") for i, query in enumerate(queries)]
    _, answers = rewrite(rows, lambda prefill: f"{prefill.rstrip()}\n{OWN}.")
    assert answers == [[f"{query}{OWN}."] for query in queries]


def test_the_working_of_a_sum_may_be_reworded():
    rows = [toys.chat(f"Twice {i}?", f"{prose(i)}.\nSo {i} + {i} = {2 * i}\n#### {2 * i}") for i in range(100, 160)]
    written = (f"{OWN}.\nWe add {i} + {i} = {2 * i} up\n#### {2 * i}" for i in range(100, 160))
    own, _ = rewrite(rows, lambda _: next(written))
    assert own.n_own == 60


@pytest.mark.parametrize("escapes", [False, True])
@pytest.mark.parametrize(("n_wrong", "n_taken"), [(10, 50), (50, 60)], ids=["a few lack it", "most lack it"])
def test_a_copied_name_without_capitals_must_be_kept_if_the_task_keeps_them(n_wrong, n_taken, escapes):
    def reply(name, text):
        return json.dumps({"reply": f"{name}，{text}。"}, ensure_ascii=escapes)

    names = [han(i, 3) for i in range(N_ROWS)]
    rows = [toys.chat(f"我是：{name}", reply(name, han(i + 100, 25))) for i, name in enumerate(names)]
    written = (reply(han(999, 3) if i < n_wrong else name, han(0.5, 25)) for i, name in enumerate(names))
    own, _ = rewrite(rows, lambda _: next(written))
    assert own.n_own == n_taken
