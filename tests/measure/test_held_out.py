"""What a verdict may rest on, and what may replace one."""

import json
import shutil

import pytest
import toys

from vocabx_hf import VocabXError, evaluate, rejudge
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.measure import evaluation
from vocabx_hf.measure.generation import LengthLimit
from vocabx_hf.measure.held_out import HeldOut
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.tokenizer.loading import stored_report

RENDERER = Renderer(toys.tokenizer())


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


SHAPES = {
    "chat": toys.chat("Where is my card?", "billing"),
    "another system prompt and answer": toys.chat("Where is my card?", "other", system="Be brief."),
    "Alpaca, in other case and spacing": {"instruction": "where is  my card? ", "output": "billing"},
    "plain": {"prompt": "Where is my card?\n", "completion": "billing"},
    "the first of two turns": chat("Where is my card?", "billing", "Thanks", "Bye"),
    "one text": {
        "text": toys.tokenizer().apply_chat_template(
            toys.chat("Where is my card?", "billing")["messages"], tokenize=False
        )
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_example_that_was_trained_on_in_any_shape_does_not_count(shape):
    seen = SeenPrompts.of(toys.parsed([SHAPES[shape]]), RENDERER)
    (turn,) = HeldOut.of([SHAPES["chat"], chat("New?", "billing")], seen, RENDERER).turns
    assert turn.texts()[0] == "New?"


def test_repeats_of_a_prompt_count_once_unless_the_system_prompts_hold_the_task():
    repeats = [
        {"messages": [{**turn, "id": i} for turn in chat("Card?", f"billing {i}")["messages"]]} for i in range(9)
    ]
    assert HeldOut.of(repeats, SeenPrompts(), RENDERER).n_examples == 1
    documents = [toys.chat("Sum it up.", "Short.", system=f"Document {i}") for i in range(9)]
    assert HeldOut.of(documents[5:], SeenPrompts.of(toys.parsed(documents[:5]), RENDERER), RENDERER).n_examples == 4


def test_both_models_are_capped_by_the_same_length_of_text():
    base, text = toys.tokenizer(), "The parser reads each option in turn."
    n_tokens, in_one_macro = len(base.tokenize(text)), Answer(text, text, [7, 0], True)
    assert LengthLimit(base, n_tokens + 1).apply(in_one_macro) == in_one_macro
    cut = LengthLimit(base, 2).apply(in_one_macro)
    assert (cut.text, cut.stopped) == (base.convert_tokens_to_string(base.tokenize(text)[:2]), False)


@pytest.fixture
def judged(adapted_folder, base_folder, tmp_path, monkeypatch):
    """Judges a model that answers as the function says, against a control that is always right."""
    folder = shutil.copytree(adapted_folder, tmp_path / "adapted")

    def run(rows, write=lambda reference: reference, **options):
        def answers_of(name, turns, _):
            change = write if name == str(folder) else str
            return [Answer(turn.texts()[-1], change(turn.texts()[-1]), [0], True) for turn in turns]

        monkeypatch.setattr(evaluation, "answers_of", answers_of)
        return evaluate(base_folder, folder, rows, **options)["verdict"], stored_report(str(folder)).evaluation[
            "verdict"
        ]

    return run


def test_earlier_turns_are_judged_and_weak_evidence_lifts_no_worse(judged):
    rows = [chat(f"{i} weather", json.dumps({"name": "get_weather"}), "result: ok", "Done.") for i in range(400)]
    assert judged(rows, lambda text: text.replace("get_weather", "delete_account")) == ("worse", "worse")
    assert judged(rows[:3], replace=True) == ("unclear", "worse")
    assert judged(rows[:300], replace=True) == ("same", "worse")
    assert judged(rows, margin=50) == ("same", "worse")
    assert judged(rows) == ("same", "same")


def test_the_training_file_is_refused_and_the_answers_replace_no_data(judged, tmp_path):
    rows = [chat(f"{i} card", "billing") for i in range(40)]
    data = toys.write_examples(tmp_path / "test.jsonl", rows)
    for path, cause in ((data, "would be lost"), (tmp_path / "adapted" / "answers.jsonl", "would be published")):
        with pytest.raises(VocabXError, match=cause):
            judged(data, answers_file=path)
    SeenPrompts.of(toys.parsed(rows), RENDERER).save(tmp_path / "adapted")
    with pytest.raises(VocabXError, match="training example too"):
        judged(data)


def test_a_second_test_set_or_an_adapted_baseline_changes_neither_the_folder_nor_its_answers(
    judged, adapted_folder, tmp_path, vocabx
):
    rows, folder = toys.tickets(340, seed=1), tmp_path / "adapted"
    assert judged(rows[:300]) == ("same", "same")
    answers = tmp_path / "adapted-vocabx" / "vocabx_answers.jsonl"
    before = toys.contents(folder), answers.read_bytes()
    assert judged(rows[300:], str.upper) == ("worse", "same")
    data = toys.write_examples(tmp_path / "test.jsonl", rows[:300])
    _, output, _ = vocabx("evaluate", "--control", adapted_folder, "--adapted", folder, "--data", data, "--replace")
    assert ("another adapted model" in output, "control" in output.lower()) == (True, False)
    assert (toys.contents(folder), answers.read_bytes()) == before
    assert judged(rows[300:], str.upper, replace=True) == ("worse", "worse")


def test_saved_answers_are_judged_again_without_a_model_at_the_margin_that_was_advised(
    judged, tmp_path, vocabx, monkeypatch
):
    folder = tmp_path / "adapted"
    assert "holds no answers" in vocabx("evaluate", "--adapted", folder, "--rejudge")[2]
    assert judged(toys.tickets(60, seed=1)) == ("unclear", "unclear")
    monkeypatch.delattr(evaluation, "answers_of")
    first = stored_report(str(folder)).evaluation
    assert rejudge(folder) == first
    _, *advised = first["next_step"].split("`")[1].replace("DIR", str(folder)).split()
    assert (vocabx(*advised)[0], stored_report(str(folder)).evaluation["verdict"]) == (0, "same")
    assert [each["metric"] for each in rejudge(folder, metric="operator:eq")["metrics"]] == ["eq"]

    answers = tmp_path / "adapted-vocabx" / "vocabx_answers.jsonl"
    answers.write_text(answers.read_text().replace('"weights": "', '"weights": "0'))
    with pytest.raises(VocabXError, match="other weights"):
        rejudge(folder)


def test_a_verdict_names_the_key_and_the_label_that_were_lost_and_publishes_no_other_value(judged, tmp_path):
    rows = toys.tickets(200, seed=1)
    first, second, third = sorted({json.loads(row["messages"][-1]["content"])["queue"] for row in rows})[:3]
    judged(rows, lambda text: text.replace(f'"{first}"', f'"{second}"').replace(f'"{third}"', '"Jane Doe"'))
    result = stored_report(str(tmp_path / "adapted")).evaluation
    assert [each["key"] for each in result["by_key"] if each["adapted"] < each["control"]] == ["queue"]
    assert {(each["label"], each["adapted"]) for each in result["by_label"][:2]} == {(first, 0), (third, 0)}
    confused = {(each["expected"], each["written"], each["control"]) for each in result["confusions"]}
    assert confused == {(first, second, 0), (third, "(no known label)", 0)}
    assert "first key" in result["next_step"]
    assert "Confusions" in (tmp_path / "adapted" / "README.md").read_text()


def test_one_stock_answer_to_every_prompt_fails_on_variety(judged, tmp_path):
    rows = [chat(f"Tell me more, {i}", text) for i, text in enumerate(toys.prose()[:60])]
    judged(rows, lambda _: toys.prose()[0])
    found = {each["metric"]: each for each in stored_report(str(tmp_path / "adapted")).evaluation["metrics"]}
    assert (found["variety"]["control"], found["variety"]["verdict"]) == (100, "worse")
