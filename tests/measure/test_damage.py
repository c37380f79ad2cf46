"""Test the verdict as one tests a test: damage a tenth of a good model's answers, and see that it does not pass."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest

from vocabx_hf.measure.metrics import fitting_metrics, variety_scores
from vocabx_hf.measure.own_metric import load_metric
from vocabx_hf.measure.scoring import Answer, score
from vocabx_hf.measure.verdict import judge

N_ANSWERS, N_TRIALS = 500, 100
CITIES = [
    f"{start}{end}" for start in ("Oster", "Wex", "Lind", "Karl") for end in ("by", "ford", "holm", "stad", "ton")
]
OPENINGS = ("We have booked your trip", "Your journey is now booked", "I have found you a train")


def sound(generator, kind):
    """(prompt, reference, a function that writes a sound answer, which is now and then wrong or worded otherwise)"""
    start, end = generator.sample(CITIES, 2)
    label = generator.choices(["billing", "travel", "fraud"], [5, 4, 1])[0]
    base_fare = generator.randrange(100, 400)

    def write(slips):
        chosen = "other" if generator.random() < slips else label
        fare = f"You can pay the fare of ${base_fare + 20 + (generator.random() < slips)} on the train."
        prose = f"{generator.choice(OPENINGS)} from {start} to {end}. {fare} Have a good day, and write if need be."
        call = json.dumps({"name": chosen, "arguments": {"from": start, "to": end}})
        return {
            "label": chosen,
            "prose": prose,
            "call": call,
            "tagged call": f"<tool_call>\n{call}\n</tool_call>",
            "words and a call": f"I will look that up.\n<tool_call>\n{call}\n</tool_call>",
            "grade": json.dumps({"queue": chosen, "comment": prose}),
        }[kind]

    return f"From {start} to {end} at {base_fare}, ticket {generator.getrandbits(30)}", write(0), write


def swapped(answer):
    first, second = (word for word in answer.text.replace(".", " ").replace('"', " ").split() if word in CITIES)
    return replace(answer, text=answer.text.replace(first, "\0").replace(second, first).replace("\0", second))


def saying(change):
    return lambda answer: replace(answer, text=change(answer.text))


# name: (the kinds of answer and their shares, which answers are damaged, how)
DAMAGES = {
    "one rare label": ({"label": 1}, "fraud", saying(lambda _: "billing")),
    "the prose among calls": ({"call": 9, "prose": 1}, "good day", saying(lambda _: "zzz")),
    "the calls among prose": ({"call": 1, "prose": 9}, "arguments", saying(lambda _: '{"name": "delete_account"}')),
    "cut endings": ({"prose": 1}, "", saying(lambda text: text[:-8])),
    "a dropped sentence": ({"prose": 1}, "", saying(lambda text: text.partition(" Have")[0])),
    "a cut comment": ({"grade": 1}, "", saying(lambda text: text[:-10] + '"}')),
    "invalid JSON": ({"grade": 1}, "", saying(lambda text: text[:-1])),
    "swapped values in prose": ({"prose": 1}, "", swapped),
    "swapped arguments": ({"call": 1}, "", swapped),
    "no stop": ({"prose": 1}, "", lambda answer: replace(answer, stopped=False)),
    "a wrong amount": ({"prose": 1}, "", saying(lambda text: text.replace("$", "$1"))),
    "a wrong amount in a comment": ({"grade": 1}, "", saying(lambda text: text.replace("$", "$1"))),
    "a negation": ({"prose": 1}, "", saying(lambda text: text.replace(" can ", " can't "))),
    "a lost space in a comment": ({"grade": 1}, "", saying(lambda text: text.replace("good day", "goodday"))),
    "a special token": ({"prose": 1}, "", saying(lambda text: f"</s>{text}")),
    "nonsense before a call": (
        {"words and a call": 1},
        "",
        saying(lambda text: text.replace("will look", "zzzz qqqqq")),
    ),
    "no call tags": ({"tagged call": 1}, "", saying(lambda text: text.split("\n")[1])),
    "a phrase twice": ({"prose": 1}, "", saying(lambda text: f"{text} Have a good day.")),
    "an invented name": ({"prose": 1}, "", saying(lambda text: text.replace("the train", "the Azure train"))),
}


@cache
def pool(shares):
    """(prompts, the control's answers, the metrics, and by metric the control's and an equal model's scores)"""
    generator, (kinds, weights) = random.Random(0), zip(*shares, strict=True)
    asked = [sound(generator, kind) for kind in generator.choices(kinds, weights, k=2 * N_ANSWERS)]
    control, equal = ([Answer(reference, write(0.03), [], True) for _, reference, write in asked] for _ in range(2))
    prompts = [prompt for prompt, _, _ in asked]
    metrics = fitting_metrics(prompts, control, ())
    triples = list(zip(prompts, control, equal, strict=True))
    scores = {metric.name: [(metric(prompt, a), metric(prompt, b)) for prompt, a, b in triples] for metric in metrics}
    return prompts, control, metrics, scores | {"variety": variety_scores(control, equal)}


def verdicts(scores, may_swap):
    generator = random.Random(1)
    for _ in range(N_TRIALS):
        chosen = generator.sample(range(2 * N_ANSWERS), N_ANSWERS)
        steps = [generator.choice((1, -1)) if may_swap else 1 for _ in chosen]  # Which of two equals is the control.
        drawn = {
            name: [pairs[i][::step] for i, step in zip(chosen, steps, strict=True) if None not in pairs[i]]
            for name, pairs in scores.items()
        }
        yield judge(drawn, 1, n_examples=N_ANSWERS)[0]


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_to_a_tenth_of_the_answers_seldom_passes(name):
    shares, marker, damage = DAMAGES[name]
    prompts, control, metrics, sound_scores = pool(tuple(shares.items()))
    generator = random.Random(0)
    is_hit = [marker in answer.reference if marker else generator.random() < 0.1 for answer in control]
    # The damaged model is the control elsewhere, which gives the narrowest interval and so the best chance to pass.
    scores = {
        metric.name: [
            (before, metric(prompts[i], damage(control[i])) if is_hit[i] else before)
            for i, (before, _) in enumerate(sound_scores[metric.name])
        ]
        for metric in metrics
    }
    assert sum(verdict in ("same", "better") for verdict in verdicts(scores, may_swap=False)) <= 0.05 * N_TRIALS


@pytest.mark.parametrize("shares", sorted({tuple(shares.items()) for shares, _, _ in DAMAGES.values()}), ids=str)
def test_an_equal_model_is_seldom_worse(shares):
    assert list(verdicts(pool(shares)[-1], may_swap=True)).count("worse") <= 0.05 * N_TRIALS


@pytest.mark.parametrize("outlier", [1.0000001, 50])
def test_one_score_outside_the_scale_does_not_flip_the_verdict(outlier):
    assert judge({"m": [(outlier, outlier)] + [(1, 1)] * 899 + [(1, 0)] * 100}, 1)[0] not in ("same", "better")


def test_a_metric_declares_its_scale_and_gets_strings_whatever_its_parameters_are_called():
    def stars(guess, reference):
        return 5 if "4" in guess else 1

    stars.scale = (1, 5)
    metric = load_metric(stars)
    assert (metric("", Answer("4", "It is 4", [], True)), metric("", Answer("4", "It is 4", [], False))) == (5, 1)
    assert judge({"stars": [(5, 5)] * 900 + [(5, 4)] * 100}, 1, {"stars": metric.scale})[0] == "worse"
    assert load_metric("os.path:commonprefix@0:100").scale == (0, 100)


def test_a_wrong_decision_is_scored_under_a_dotted_key_and_in_a_choice():
    nested = Answer('{"a": {"name": "x"}, "b": {"name": "y"}}', '{"a": {"name": "z"}, "b": {"name": "y"}}', [], True)
    assert score([nested], ["a.name", "b.name"])["decisions"] == {"a.name": 0, "b.name": 1}
    answers = [Answer(f"Send it by {way}.", "Send it by air.", [], True) for way in ("air", "sea")]
    assert score(answers, ["it by"])["decisions"] == {"it by": 0.5}
