"""Test the verdict as one tests a test: damage a tenth of a good model's answers, and see that it does not pass."""

import json
import random
from dataclasses import replace

import pytest

from vocabx_hf.measure.metrics import fitting_metrics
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

    def write(slips):
        chosen = "other" if generator.random() < slips else label
        prose = f"{generator.choice(OPENINGS)} from {start} to {end}. Have a good day, and write if plans change."
        return {
            "label": chosen,
            "prose": prose,
            "call": json.dumps({"name": chosen, "arguments": {"from": start, "to": end}}),
            "grade": json.dumps({"queue": chosen, "comment": prose}),
        }[kind]

    return f"From {start} to {end}, ticket {generator.getrandbits(30)}", write(0), write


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
}


def scored(name):
    """For each metric: (control's, an equal model's, the damaged one's) score on a pool of answers to draw from."""
    shares, marker, damage = DAMAGES[name]
    generator = random.Random(0)
    asked = [sound(generator, kind) for kind in generator.choices(list(shares), shares.values(), k=2 * N_ANSWERS)]
    control, equal = ([Answer(reference, write(0.03), [], True) for _, reference, write in asked] for _ in range(2))
    is_hit = [marker in reference if marker else generator.random() < 0.1 for _, reference, _ in asked]
    # The damaged model is the control elsewhere, which gives the narrowest interval and so the best chance to pass.
    damaged = [damage(answer) if hit else answer for answer, hit in zip(control, is_hit, strict=True)]
    prompts = [prompt for prompt, _, _ in asked]
    return {
        metric.name: [
            [metric(prompt, answer) for answer in each]
            for prompt, *each in zip(prompts, control, equal, damaged, strict=True)
        ]
        for metric in fitting_metrics(prompts, control, ())
    }


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_to_a_tenth_of_the_answers_seldom_passes_and_an_equal_model_is_seldom_worse(name):
    scores, generator, n_passed, n_failed = scored(name), random.Random(1), 0, 0
    for _ in range(N_TRIALS):
        chosen = generator.sample(range(2 * N_ANSWERS), N_ANSWERS)
        flips = [generator.random() < 0.5 for _ in chosen]  # Which of two equal models is the control.
        drawn = {
            metric: [(rows[i], flip) for i, flip in zip(chosen, flips, strict=True) if None not in rows[i]]
            for metric, rows in scores.items()
        }
        equal = {metric: [(row[flip], row[not flip]) for row, flip in rows] for metric, rows in drawn.items()}
        damaged = {metric: [(row[0], row[2]) for row, _ in rows] for metric, rows in drawn.items()}
        n_failed += judge(equal, 1, n_examples=N_ANSWERS)[0] == "worse"
        n_passed += judge(damaged, 1, n_examples=N_ANSWERS)[0] in ("same", "better")
    assert max(n_passed, n_failed) <= 0.05 * N_TRIALS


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
