import json
import shutil
import subprocess
import sys
import weakref
from unittest.mock import Mock

import pytest
import torch
import toys
import yaml
from safetensors.torch import load_file
from toys import contents
from transformers import AutoTokenizer
from typer.main import get_command

from vocabx_hf.cli import app
from vocabx_hf.publish import rendering
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.training.recipes import adapt


@pytest.fixture
def job(base_folder, data_file):
    return ["--model", base_folder, "--data", data_file]


def test_build_writes_a_tokenizer_and_its_report_and_prints_one_line(vocabx, job, tmp_path):
    flags = ["--vocab-size", "1,024", "--prices", "assistant=30", "--protect", "priority=copy", "--max-subwords", 0]
    code, out, _ = vocabx("build", *job, "-o", tmp_path / "new" / "out", *flags)
    assert (code, out.count("\n")) == (0, 1)
    assert all(word in out for word in ("tokens", "cost", "vocabulary 1,504 → 1,024"))
    assert len(AutoTokenizer.from_pretrained(tmp_path / "new" / "out")) == 1024
    options = json.loads((tmp_path / "new" / "out" / "vocabx_report.json").read_text())["options"]
    assert (options["prices"]["assistant"], options["protect"], options["max_subwords"]) == (
        30,
        {"priority": "copy"},
        0,
    )
    assert_valid(tmp_path / "new" / "out")


def test_analyze_shows_what_it_found_and_why(vocabx, job):
    code, out, _ = vocabx("analyze", *job, "--details")
    assert code == 0
    assert all(words in out for words in ('"queue"', "decision", "occur in the prompt", "Answer"))
    assert json.loads(vocabx("analyze", *job, "--json")[1])["format_version"] == 1


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 4], ["--method", "none"]])
def test_adapt_trains_measures_and_keeps_standard_output_to_json(flags, vocabx, job, tmp_path):
    held_out = toys.write_examples(tmp_path / "test.jsonl", toys.tickets(4, seed=1) + toys.tickets(3))
    code, out, _ = vocabx("adapt", *job, "--eval-data", held_out, "-o", tmp_path / "out", "--json", *flags)
    report = json.loads(out)
    assert code == 0
    assert report == json.loads((tmp_path / "out" / "vocabx_report.json").read_text())
    assert report["quality"]["bits_per_byte"] > 0
    assert report["quality"]["data"] == "4 evaluation examples"  # The other three were trained on.
    assert any("failed to stop" in warning for warning in report["warnings"])


def test_adapt_trains_on_all_of_a_long_plain_text(vocabx, base_folder, tmp_path):
    data = toys.write_examples(tmp_path / "rows.jsonl", [{"text": "\n\n".join(toys.prose()[:40])}])
    held_out = toys.write_examples(tmp_path / "test.jsonl", [{"text": text} for text in toys.prose()[40:44]])
    flags = ["--model", base_folder, "--data", data, "--eval-data", held_out, "--max-length", 32, "--json"]
    little, much = (
        json.loads(vocabx("adapt", *flags, "-o", tmp_path / str(rate), "--learning-rate", rate)[1])["quality"]
        for rate in (1e-6, 1e-2)
    )
    assert much["bits_per_byte"] < 0.95 * little["bits_per_byte"]


def test_the_demo_runs_on_its_own_data(vocabx, base_folder, tmp_path):
    code, out, _ = vocabx("demo", "--model", base_folder, "--rows", 40, "-o", tmp_path / "out")
    assert code == 0
    assert all(words in out for words in ("A held-out request:\ndef ", "As the model wrote it", "exact match"))
    report = json.loads((tmp_path / "out" / "vocabx_report.json").read_text())
    assert (report["evaluation"]["margin"], report["serving"][0]["finished"]) == (10, True)


def test_every_command_that_reads_data_takes_the_same_flags_for_it():
    by_command = [{each.name for each in command.params} for command in get_command(app).commands.values()]
    readers = [names for names in by_command if "data" in names]
    assert len(readers) >= 7
    assert set.intersection(*readers) >= {"messages_column", "prompt_column", "chat", "split", "skip_bad_rows"}


def test_chats_are_read_from_a_column_of_any_name(vocabx, base_folder, tmp_path):
    data = toys.write_examples(tmp_path / "d.jsonl", [{"dialogue": row["messages"]} for row in toys.tickets(20)])
    job = ("analyze", "--model", base_folder, "--data", data)
    assert "assistant" in json.loads(vocabx(*job, "--messages-column", "dialogue", "--json")[1])["tokens"]["fields"]
    assert "name it with --messages-column" in vocabx(*job, "--text-column", "dialogue")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vocab-size", 100], "Pass vocab_size=260"),
        (["--vocab-size", "big"], "whole number"),
        (["--prices", "answer=3"], "system, user, tool and assistant"),
        (["--prices", "user=-1"], "0 or more"),
        (["--preset", "save"], "Did you mean 'safe'"),
        (["--data", "missing.jsonl"], "There is no file"),
        (["--model", "./no/such/model"], "No tokenizer could be loaded"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_no_folder(flags, message, vocabx, job, tmp_path):
    code, out, err = vocabx("build", *job, "-o", tmp_path / "a" / "b", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_other_folders_are_not_overwritten_unasked(vocabx, job, base_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "--overwrite" in vocabx("build", *job, "-o", tmp_path)[2]
    assert "base model's own" in vocabx("build", *job, "-o", base_folder, "--overwrite")[2]
    assert vocabx("build", *job, "-o", tmp_path, "--overwrite")[0] == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_build_does_not_replace_a_trained_model_unasked(vocabx, job, adapted_folder, tmp_path):
    folder = shutil.copytree(adapted_folder, tmp_path / "out")
    assert "--overwrite" in vocabx("build", *job, "-o", folder)[2]
    assert contents(folder) == contents(adapted_folder)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_while_writing_leaves_the_previous_folder_whole(error, vocabx, job, tmp_path, monkeypatch):
    vocabx("build", *job, "-o", tmp_path / "out")
    before = contents(tmp_path / "out")

    def fail(*_):
        raise error

    monkeypatch.setattr(rendering, "write_card", fail)
    assert vocabx("build", *job, "-o", tmp_path / "out", "--vocab-size", 512)[0] != 0
    assert contents(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_without_torch_build_works_and_adapt_names_the_extra(job, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from vocabx_hf.cli import main; main()"

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)

    assert run("build", *job, "-o", tmp_path / "built").returncode == 0
    refused = run("adapt", *job, "-o", tmp_path / "adapted")
    assert (refused.returncode, "vocabx-hf[train]" in refused.stderr) == (2, True)


@pytest.mark.parametrize("error", [RuntimeError("Out of memory"), KeyboardInterrupt()])
def test_a_failure_after_training_keeps_the_trained_model(error, vocabx, job, tmp_path, monkeypatch):
    monkeypatch.setattr("vocabx_hf.training.recipes.adapt.measure_quality", Mock(side_effect=error))
    held_out = toys.write_examples(tmp_path / "test.jsonl", toys.tickets(2, seed=1))
    code, _, err = vocabx("adapt", *job, "--eval-data", held_out, "-o", tmp_path / "out", "--own-answers", "false")
    (kept,) = (path.parent for path in tmp_path.glob("*out*/model.safetensors"))
    assert (code, str(kept) in err) == (2, True)
    assert_valid(kept)


def test_a_kill_while_writing_leaves_the_previous_folder_whole(tmp_path):
    (report := tmp_path / "out" / "vocabx_report.json").parent.mkdir()
    report.write_text("old")
    code = (
        "import os, pathlib, sys; from vocabx_hf.folders.writing import staged_output\n"
        "with staged_output(pathlib.Path(sys.argv[1])) as new:\n"
        "    (new / sys.argv[2]).write_text('new'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, report.parent, report.name]).returncode == -9
    assert (list(report.parent.iterdir()), report.read_text()) == ([report], "old")


@pytest.mark.parametrize("command", [["build"], ["adapt", "--epochs", 0]], ids=["build", "swap"])
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin", "pytorch_model.bin"])
def test_trained_weights_of_any_kind_are_not_replaced_unasked(command, name, vocabx, job, tmp_path):
    for each in (name, "vocabx_report.json"):
        (tmp_path / each).write_text("trained")
    assert "would be lost" in vocabx(*command, *job, "-o", tmp_path)[2]
    assert contents(tmp_path) == {name: b"trained", "vocabx_report.json": b"trained"}


def test_overwriting_keeps_the_folders_mode_and_removes_another_tokenizers_files(vocabx, job, tmp_path):
    (folder := tmp_path / "out").mkdir(0o750)
    for name in (stale := {"vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"}):
        (folder / name).write_text("{}")
    assert vocabx("build", *job, "-o", folder, "--overwrite")[0] == 0
    assert (folder.stat().st_mode & 0o777, [name for name in stale if contents(folder).get(name) == b"{}"]) == (
        0o750,
        [],
    )


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [([], "This model is untrained", "control"), (["--method", "none"], "unchanged, and saves no tokens", "learnt")],
)
def test_a_card_claims_no_more_than_the_folder_holds(flags, said, unsaid, vocabx, job, tmp_path):
    assert vocabx("adapt", *job, "--epochs", 0, *flags, "-o", tmp_path)[0] == 0
    opening = (tmp_path / "README.md").read_text().partition("## Use")[0]
    assert (said in opening, unsaid in opening) == (True, False)


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2], ["--load-in-4bit"]], ids=["full", "lora", "qlora"])
def test_adapt_keeps_a_bases_precision_and_holds_one_model_at_a_time(flags, vocabx, tmp_path, monkeypatch):
    if "--load-in-4bit" in flags:
        pytest.importorskip("bitsandbytes")
    tokenizer, models, dtypes, load = toys.tokenizer(), weakref.WeakSet(), [], adapt.load_model
    toys.model(tokenizer).bfloat16().save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)

    def load_alone(*arguments, **keywords):
        assert not models
        models.add(model := load(*arguments, **keywords))
        model.model.norm.register_forward_pre_hook(lambda norm, _: dtypes.append(norm.weight.dtype))
        return model

    monkeypatch.setattr(adapt, "load_model", load_alone)
    data, held_out = (toys.write_examples(tmp_path / f"{n}.jsonl", toys.tickets(n, seed=n)) for n in (24, 1))
    assert (
        vocabx("adapt", "--model", base, "--data", data, "--eval-data", held_out, "-o", tmp_path / "out", *flags)[0]
        == 0
    )
    assert dtypes[0] == (torch.bfloat16 if flags else torch.float32)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.bfloat16}


def test_sft_runs_a_yaml_file_and_flags_of_trl(vocabx, base_folder, data_file, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    settings = {"model_name_or_path": str(base_folder), "dataset_name": str(data_file.parent), "use_peft": True}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "vocabx": {"vocab_size": 640}}
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(settings))
    flags = ["sft", "--config", tmp_path / "sft.yaml", "--max_steps", 2, "--output_dir", tmp_path / "out"]
    assert vocabx(*flags)[0] == 0
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 640
    assert_valid(tmp_path / "out")
    assert "Did you mean 'preset'" in vocabx(*flags, "--vocabx", '{"presets": "max"}')[2]
