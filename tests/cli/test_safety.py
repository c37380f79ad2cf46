"""Under default settings no command loses a model, and no model's folder holds the data."""

import json
import shutil

import pytest
import toys
from toys import contents

from vocabx_hf.folders import writing
from vocabx_hf.measure import evaluation

CANARIES = ("Zyxwvut", "canary_key", "CanaryLabel", "jane.roe@example.com")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    answer = {"queue": CANARIES[2], "priority": 40, "customer": CANARIES[0], "note": CANARIES[3], CANARIES[1]: [1] * 9}
    planted = toys.chat(f"My name is {CANARIES[0]}, at {CANARIES[3]}.", json.dumps(answer))
    return toys.write_examples(tmp_path_factory.mktemp("data") / "d.jsonl", [*toys.tickets(100), planted])


@pytest.fixture
def adapt(vocabx, base_folder, data, tmp_path):
    common = ("--model", base_folder, "--data", data, "-o", tmp_path / "out", "--epochs", 0.1)
    return lambda *flags: vocabx("adapt", *common, *flags)


def test_no_models_folder_holds_what_one_example_alone_does(adapt, vocabx, data, tmp_path):
    assert adapt("--control")[0] == 0
    flags = ("--data", data, "-o", tmp_path / "student", "--epochs", 0.1, "--max-new-tokens", 4)
    assert vocabx("distill", "--model", tmp_path / "out-control", *flags)[0] == 0
    for name in ("out", "out-control", "student"):
        files = contents(tmp_path / name)
        assert not [path for path in files for canary in CANARIES if canary.encode() in files[path]]
        assert not [path for path in files if "/" in path or path.endswith(".jsonl")]


def test_a_trained_model_is_replaced_only_when_told_and_never_by_a_worse_one(
    adapt, vocabx, data, tmp_path, monkeypatch
):
    assert adapt()[0] == 0
    good = contents(tmp_path / "out")
    distill = ("distill", "--model", shutil.copytree(tmp_path / "out", tmp_path / "teacher"), "--data", data)
    for code, _, error in (adapt(), vocabx(*distill, "-o", tmp_path / "out")):
        assert code == 2 and "--overwrite" in error

    stock = evaluation.judge
    monkeypatch.setattr(evaluation, "judge", lambda *given: ("worse", "It is.", stock(*given)[2]))
    code, _, error = adapt("--control", "--overwrite")
    assert (code, "out-worse" in error, contents(tmp_path / "out")) == (1, True, good)
    assert "No saving is claimed" in (tmp_path / "out-worse" / "README.md").read_text()
    assert vocabx("verify", tmp_path / "out-worse")[0] == 0


def test_a_second_run_into_a_busy_folder_and_a_rate_of_0_are_refused(adapt, tmp_path):
    with writing.lock_output(tmp_path / "out"):
        assert "Another run is writing" in adapt()[2]
    assert "nothing is learnt" in adapt("--learning-rate", 0)[2]
