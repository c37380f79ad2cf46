"""The metrics, the verdict, and `vocabx evaluate`."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import toys

import vocabx_hf
from vocabx_hf import VocabXError
from vocabx_hf.measure import evaluation
from vocabx_hf.measure.metrics import fitting_metrics
from vocabx_hf.measure.own_metric import load_metric
from vocabx_hf.measure.saved_answers import AnswerPairs
from vocabx_hf.measure.scoring import Answer, is_exact
from vocabx_hf.measure.verdict import judge
from vocabx_hf.tokenizer.loading import stored_report

ROWS = toys.tickets(400, seed=1)


def answer(reference, text=None):
    return Answer(reference, reference if text is None else text, [0] * 5, True)


def verdicts(n, loss, noise, n_metrics=1, n_trials=400):
    """Of simulated pairs of models that disagree on `noise` of the examples by chance, and on `loss` more."""
    generator, found = np.random.default_rng(n), []
    outcomes, shares = np.array([(1, 0), (0, 1), (1, 1)]), [noise / 2 + loss, noise / 2, 1 - noise - loss]
    for _ in range(n_trials):
        scores = {str(i): outcomes[generator.choice(3, n, p=shares)].tolist() for i in range(n_metrics)}
        found.append(judge(scores, 1)[0])
    return {name: found.count(name) / n_trials for name in ("better", "same", "worse", "unclear")}


@pytest.mark.parametrize("noise", [0, 0.02, 0.2])
@pytest.mark.parametrize("n", [30, 100, 400])
def test_a_worse_model_is_seldom_passed_and_an_equal_one_seldom_failed(n, noise):
    worse = verdicts(n, 0.03, noise)
    assert worse["better"] + worse["same"] <= 0.05
    assert verdicts(n, 0, noise)["worse"] <= 0.05


def test_several_metrics_fail_an_equal_model_no_more_often_and_enough_examples_decide():
    assert verdicts(200, 0, 0.2, n_metrics=4)["worse"] <= 0.05
    assert verdicts(6000, 0, 0.02, n_trials=30)["unclear"] < 0.1
    assert verdicts(3000, 0.03, 0.02, n_trials=30)["worse"] == 1


@pytest.mark.parametrize(
    ("metric", "n_lost", "is_unseen", "verdict"),
    [
        ("chrf", 20, True, "worse"),
        ("chrf", 20, False, "unclear"),
        ("chrf", 80, False, "worse"),
        ("no_repeats", 20, False, "worse"),
    ],
)
def test_a_small_loss_on_prompts_that_the_control_trained_on_fails_no_model(metric, n_lost, is_unseen, verdict):
    answers = [answer("Yes.")] * 400
    pairs = AnswerPairs(["Why?"] * 400, answers, answers, range(400), "400 examples", is_unseen, "control", None)
    scores = {"chrf": [[1, 1]] * 400, metric: [[1, 0]] * n_lost + [[1, 1]] * (400 - n_lost)}
    assert evaluation._evaluation(pairs, scores, {}, evaluation.Judging(), None)["verdict"] == verdict


def test_an_unclear_verdict_says_what_would_settle_it():
    verdict, reason, _ = judge({"m": [(1, 1)] * 10}, 50)
    assert (verdict, "too few" in reason) == ("unclear", True)
    verdict, reason, _ = judge({"m": [(0, 0)] * 900 + [(0, 1)] * 100}, 1)
    assert (verdict, "gets nothing right" in reason) == ("unclear", True)
    pairs = [(1, 1)] * 90 + [(1, 0), (0, 1)] * 5
    verdict, reason, _ = judge({"m": pairs}, 1)
    n = int(reason.split("about ")[1].split()[0].replace(",", ""))
    assert (verdict, judge({"m": pairs * (n // 90)}, 1)[0], judge({"m": pairs * (n // 120)}, 1)[0]) == (
        "unclear",
        "same",
        "unclear",
    )
    assert judge({"m": pairs}, float(reason.rpartition(" ")[2][:-1]))[0] == "same"


@pytest.mark.parametrize(
    ("reference", "text", "right"),
    [
        ('{"a": 1, "b": [2.0]}', '```json\n{"b":[2],\n"a":1}\n```', True),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": 1}', '{"a": 1} and more', False),
        ('<tool_call>{"a": 1}</tool_call><tool_call>{"b": 1}</tool_call>', '<tool_call>{"a": 1}</tool_call>', False),
        ("<think>One way.</think>\n\n42", "<think>Another.</think> 42", True),
        ("<think>It is 42.</think>42", "<think>It is 42.</think>41", False),
    ],
)
def test_json_is_compared_as_json_and_thinking_is_left_out(reference, text, right):
    assert is_exact(answer(reference, text)) == right


def scores(prompts, references, texts):
    metrics = fitting_metrics(prompts, list(map(answer, references)), ())
    return {metric.name: metric(prompts[0], answer(references[0], texts)) for metric in metrics}


def test_the_metrics_fit_the_answers():
    prompts = [f"time {i}:15" for i in range(60)]
    assert scores(prompts, [f"SELECT a FROM t WHERE b = {i} ;" for i in range(60)], "SELECT a") == {"exact_match": 0}

    replies = [f"We will expect you at {i}:15, then." for i in range(60)]
    found = scores(prompts, replies, "We will expect you at 0:45, then.")
    assert (found["copied_values"], found["chrf"] > 0.7) == (0, True)
    assert scores(prompts, replies, "See you at 0:15!")["copied_values"] == 1

    graded = [
        json.dumps({"grade": i % 3, "comment": f"The essay {i} makes its case well, and ends too soon."})
        for i in range(60)
    ]
    assert scores(prompts, graded, '{"grade": 0, "comment": "Fine."}')["fields"] == 1
    assert scores(prompts, graded, graded[0].replace(": 0", ": 1"))["fields"] == 0

    sums = [f"We add the two parts, and get {i}.\n#### {i}" for i in range(60)]
    assert [scores(prompts, sums, f"So it is.\n#### {n}")["decisions"] for n in (0, 1)] == [1, 0]
    judged = [f"Review {i} was read with care. The tone is {('kind', 'harsh')[i % 2]}." for i in range(60)]
    assert scores(prompts, judged, judged[0].replace("kind", "harsh"))["decisions"] == 0


def test_a_users_metric_is_a_function_or_an_evaluate_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_metrics.py").write_text(
        "def one(prediction, reference, prompt): return prompt in prediction\n"
        "def many(guess, reference): return {'a': len(guess), 'b': len(reference)}\n"
    )
    (folder := tmp_path / "lengths").mkdir()
    (folder / "lengths.py").write_text(
        "import datasets\nimport evaluate\n"
        "class Lengths(evaluate.Metric):\n"
        "    def _info(self):\n"
        "        features = datasets.Features(dict.fromkeys(['predictions', 'references'], datasets.Value('string')))\n"
        "        return evaluate.MetricInfo(description='', citation='', features=features)\n"
        "    def _compute(self, predictions, references):\n"
        "        return {'ratio': len(predictions[0]) / len(references[0])}\n"
    )

    def score(name):
        metric = load_metric(name)
        return {metric.name: metric("x", answer("abcd", "<think>y</think>xy"))}

    assert [score(name) for name in ("my_metrics:one", "my_metrics:many#b", folder)] == [
        {"one": 1},
        {"b": 4},
        {"lengths": 0.5},
    ]
    for name, advice in (("my_metrics:many", "#a"), ("my_metrics:none", "has not loaded"), ("os:getcwd", "must take")):
        with pytest.raises(VocabXError, match=advice):
            score(name)


@pytest.fixture
def adapted(adapted_folder, tmp_path):
    return shutil.copytree(adapted_folder, tmp_path / "adapted")


def test_the_command_has_both_models_answer_and_keeps_every_answer(vocabx, base_folder, adapted, tmp_path):
    data = toys.write_examples(tmp_path / "test.jsonl", ROWS[:6] * 2)
    flags = ("--control", base_folder, "--adapted", adapted, "--data", data, "--max-new-tokens", 4)
    code, output, _ = vocabx("evaluate", *flags, "--json")
    result = json.loads(output)
    assert (code, result["verdict"], result["unfinished"]) == (1, "unclear", {"before": 6, "after": 6})
    assert stored_report(str(adapted)).evaluation == result
    saved = list(map(json.loads, (tmp_path / "adapted-vocabx" / "vocabx_answers.jsonl").read_text().splitlines()))
    assert [line["reference"] for line in saved] == [row["messages"][-1]["content"] for row in ROWS[:6]]
    assert vocabx_hf.evaluate(base_folder, adapted, ROWS[:6], max_new_tokens=4) == result

    (adapted / "vocabx_report.json").unlink()  # As another tool would leave it.
    code, output, _ = vocabx("evaluate", *flags)
    assert (code, output.splitlines()[-1].startswith("Verdict: unclear")) == (1, True)
    assert "one folder" in vocabx("evaluate", *flags, "--control", adapted)[2]


@pytest.mark.parametrize(("n_wrong", "verdict", "code"), [(0, "same", 0), (60, "worse", 1)])
def test_the_verdict_sets_the_exit_code_heads_the_card_and_guards_the_push(
    n_wrong, verdict, code, vocabx, base_folder, adapted, tmp_path, monkeypatch
):
    def answers_of(name, examples, _):
        references = [example.texts()[-1] for example in examples]
        n = n_wrong * (name == str(adapted))
        return [answer(text, "<script>|x" if i < n else None) for i, text in enumerate(references)]

    monkeypatch.setattr(evaluation, "answers_of", answers_of)
    monkeypatch.setattr("vocabx_hf.publish.hub.get_token", lambda: None)
    flags = ("--control", base_folder, "--adapted", adapted, "--data", toys.write_examples(tmp_path / "t.jsonl", ROWS))
    assert vocabx("evaluate", *flags)[0] == code
    card = (adapted / "README.md").read_text()
    assert card.index(f"Verdict: {verdict}") < card.index("No saving is claimed" if n_wrong else "fewer answer tokens")
    assert "Good morning" not in (adapted / "vocabx_report.json").read_text().partition('"evaluation"')[2]
    assert ("--allow-worse." in vocabx("push", adapted, "me/model")[2]) == (verdict == "worse")
    assert "needs a token" in vocabx("push", adapted, "me/model", "--allow-worse")[2]

    vocabx("evaluate", *flags, "--quote-examples")
    page = (adapted / "vocabx_report.html").read_text()
    assert ("&lt;script&gt;|x" in page, "<script>" in page) == (verdict == "worse", False)


def test_adapt_trains_a_control_on_the_same_examples_and_ends_in_a_verdict(vocabx, base_folder, data_file, tmp_path):
    flags = ("--model", base_folder, "--data", data_file, "-o", tmp_path / "out", "--epochs", 0.2)
    code, output, _ = vocabx("adapt", *flags, "--control")
    assert (code, output.splitlines()[-1].startswith("Verdict: unclear")) == (0, True)
    ours, control = (stored_report(str(tmp_path / name)) for name in ("out", "out-control"))
    assert (ours.data["rows"], control.data["rows"], control.options["method"]) == (108, 108, "none")
    assert ours.evaluation["data"] == "12 held-out examples"
    assert vocabx("verify", tmp_path / "out")[0] == 0


def flips(both, control_only, adapted_only, neither=0):
    return [(1, 1)] * both + [(1, 0)] * control_only + [(0, 1)] * adapted_only + [(0, 0)] * neither


@pytest.mark.parametrize("n_metrics", [1, 5])
def test_each_verdict_follows_from_the_interval_that_is_printed(n_metrics):
    for n_lost, n_won in product(range(0, 30, 2), range(0, 30, 3)):
        found = judge({str(i): flips(300, n_lost, n_won) for i in range(n_metrics)}, 1)[2][0]
        low, high = found["interval"]
        is_worse = high < 0 and found["difference"] < -1
        assert found["verdict"] == ("better" if low > 0 else "same" if low > -1 else "worse" if is_worse else "unclear")
        assert (found["losses"], found["wins"]) == (n_lost, n_won)


def test_a_tie_or_a_noisy_check_holds_up_no_clear_result_and_passes_no_model():
    tie, win = flips(100, 0, 0), flips(68, 0, 21, 11)
    assert judge({"values": win, "valid_json": tie, "no_repeats": flips(80, 10, 10)}, 1)[0] == "better"
    assert judge({"values": tie, "valid_json": tie, "no_repeats": win}, 1)[0] == "unclear"
    assert judge({"values": win, "no_repeats": flips(80, 12, 8)}, 1)[0] == "unclear"
    assert judge({"values": win, "no_repeats": flips(80, 20, 0)}, 1)[0] == "worse"


@pytest.mark.parametrize(
    ("name", "control", "adapted", "verdict"),
    [
        ("length", 1, 1.05, "same"),
        ("length", 1, 1.2, "worse"),
        ("length", 1, 0.8, "worse"),
        ("length", 0.7, 0.9, "unclear"),
        ("length", 1.5, 1.1, "same"),
        ("variety", 0.5, 0.4, "same"),
        ("variety", 0.5, 0.3, "worse"),
    ],
)
def test_length_and_variety_stay_near_the_controls_or_move_to_the_references(name, control, adapted, verdict):
    assert judge({"chrf": flips(500, 0, 0), name: [(control, adapted)] * 500}, 1)[0] == verdict
