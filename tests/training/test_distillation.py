"""`vocabx distill`."""

import json
import random
import shutil

import pytest
import toys
from peft import LoraConfig, get_peft_model
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXError, VocabXTokenizerTrainer
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.training.recipes import distill as search
from vocabx_hf.training.recipes import finetune
from vocabx_hf.training.stages import engines

ROWS = toys.completions(toys.tickets(60))
REPLIES = {"parser": "The parser reads each option in turn.", "file": "That file holds a list of default values."}


def requests(n, seed=0):
    generator = random.Random(seed)
    topics = generator.choices(list(REPLIES), k=n)
    return [toys.chat(f"{seed}{i:03} {topic}", REPLIES[topic], system="") for i, topic in enumerate(topics)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A control that has learnt its task."""
    folder, tokenizer = tmp_path_factory.mktemp("teacher"), toys.tokenizer()
    args, control = config(folder, max_steps=150), VocabXCallback(method="none")
    sft(toys.model(tokenizer), tokenizer, toys.completions(requests(200)), args, callbacks=[control]).train()
    return folder


@pytest.fixture
def distill(vocabx, teacher, tmp_path):
    prompts = toys.write_examples(tmp_path / "p.jsonl", [{"messages": row["messages"][:1]} for row in requests(100, 1)])
    common = ("--model", teacher, "--data", prompts, "-o", tmp_path / "out", "--max-new-tokens", 30)
    return lambda *flags: vocabx("distill", *common, *flags)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_prompts_alone_give_a_model_that_writes_the_teachers_answers_in_fewer_tokens(distill, teacher, tmp_path):
    before, test = files(teacher), toys.write_examples(tmp_path / "test.jsonl", requests(100, 2))
    code, output, _ = distill("--eval-data", test, "--learning-rate", 0.01, "--epochs", 6, "--margin", 5, "--json")
    result = json.loads(output)["evaluation"]
    assert (code, result["verdict"], files(teacher) == before) == (0, "same", True)
    assert result["generated_tokens"]["after"] < 0.3 * result["generated_tokens"]["before"]
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "7001 file"}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    assert REPLIES["file"] in tokenizer.decode(model.generate(**asked, max_new_tokens=3)[0])
    assert_valid(tmp_path / "out")


def test_a_stopped_run_generates_nothing_again_and_a_failed_search_keeps_its_best(
    distill, tmp_path, monkeypatch, caplog
):
    flags = ("--samples", 1, "--epochs", 0.1, "--margin", 1, "--attempts", 2, "--min-examples", 30)
    with monkeypatch.context() as patch:
        patch.setattr(search, "adapt_model", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert distill(*flags)[0] == 130
    stored = tmp_path / "out-vocabx" / "own_answers.jsonl"
    assert len(stored.read_text().splitlines()) == 90 * 2 + 10
    stored.write_text(stored.read_text() + '{"key": "cut sh')
    monkeypatch.delattr(engines, "complete")
    code, _, errors = distill(*flags)
    assert (code, "No vocabulary passed" in errors, "attempt 2 of 2" in caplog.text) == (1, True, True)
    assert "sampled from the teacher" in stored_report(str(tmp_path / "out")).evaluation["data"]
    assert_valid(tmp_path / "out")


def test_an_adapter_that_never_stops_is_converted_and_learns_no_false_stop(distill, base_folder, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(base_folder)
    model.model.norm.weight.data.neg_()
    model.save_pretrained(base := tmp_path / "base")
    toys.tokenizer().save_pretrained(base)
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(task_type="CAUSAL_LM"))
    adapter.save_pretrained(tmp_path / "adapter")
    assert distill("--model", tmp_path / "adapter", "--max-new-tokens", 5, "--epochs", 0.2)[0] == 0
    assert "trained on as far as they go" in caplog.text
    assert_valid(tmp_path / "out")


def test_the_teachers_folder_is_no_output_and_other_commands_point_to_distill(distill, vocabx, teacher, tmp_path):
    assert "teacher's own folder" in distill("-o", teacher / "inner")[2]
    assert "vocabx distill" in vocabx("analyze", "--model", teacher, "--data", tmp_path / "p.jsonl")[2]
    with pytest.raises(VocabXError, match="vocabx distill"):
        VocabXTokenizerTrainer(toys.tokenizer()).train_from_iterator([{"messages": row["prompt"]} for row in ROWS])


def test_an_adapters_base_is_no_output_and_passes_its_licence_on(distill, teacher, tmp_path):
    base = shutil.copytree(teacher, tmp_path / "base")
    (base / "LICENSE").write_text("Keep this notice.")
    (base / "README.md").write_text("---\nlicense: llama3.1\n---\n")
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(task_type="CAUSAL_LM"))
    adapter.save_pretrained(tmp_path / "adapter")
    flags = ("--model", tmp_path / "adapter", "--epochs", 0.1)
    assert "base model's own folder" in distill(*flags, "-o", base, "--overwrite")[2]
    assert distill(*flags)[0] == 0
    card = (tmp_path / "out" / "README.md").read_text()
    assert (tmp_path / "out" / "LICENSE").exists() and "license: llama3.1" in card and "out-vocabx" not in card


def test_bare_prompts_for_a_teacher_with_a_template_must_say_which_is_meant(distill, tmp_path):
    logs = toys.write_examples(tmp_path / "logs.jsonl", [{"prompt": f"{2000 + i} file"} for i in range(30)])
    assert "--plain-prompts" in distill("--data", logs)[2]
    assert distill("--data", logs, "--chat", "--epochs", 0.1)[0] == 0
    assert REPLIES["file"] in (tmp_path / "out-vocabx" / "own_answers.jsonl").read_text()


def test_a_killed_attempt_goes_on_from_its_checkpoint(distill, monkeypatch):
    steps, stock = [], finetune._Progress.on_step_end

    def count(callback, args, state, control, **_):
        steps.append(state.global_step)
        if steps == [1, 2, 3]:
            raise KeyboardInterrupt
        stock(callback, args, state, control)

    monkeypatch.setattr(finetune, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(finetune._Progress, "on_step_end", count)
    assert distill("--epochs", 0.4)[0] == 130
    distill("--epochs", 0.4)
    assert steps == [1, 2, 3, 3, 4, 5]


def test_no_evaluation_prompt_is_trained_on_and_none_that_the_teacher_knows_is_judged(distill, tmp_path):
    logged, taught = requests(100, 1)[:35], requests(200)[:10]
    distill("--eval-data", toys.write_examples(tmp_path / "test.jsonl", logged + taught), "--epochs", 0.1)
    assert stored_report(str(tmp_path / "out")).evaluation["data"] == "35 held-out examples"
    seen = SeenPrompts.load(str(tmp_path / "out"))
    assert [seen.has_prompt(parse_example(row)) for row in requests(100, 1)] == [False] * 35 + [True] * 65


@pytest.mark.parametrize("n_logs", [0, 300])
def test_the_command_and_the_callback_ask_their_teacher_the_same(distill, teacher, tmp_path, n_logs):
    rows, logs = requests(200)[:60], [{"messages": row["messages"][:1]} for row in requests(n_logs, 3)]
    data = toys.write_examples(tmp_path / "both.jsonl", rows + logs)
    distill("--data", data, "--epochs", 0.1, "--max-new-tokens", 512)
    callback = VocabXCallback(teacher=teacher, prompts=logs or None)
    args = config(tmp_path / "script", max_steps=1)
    sft(str(teacher), AutoTokenizer.from_pretrained(teacher), rows, args, callbacks=[callback]).train()
    report = stored_report(str(tmp_path / "out"))
    assert report.evaluation["data"] == callback.report.evaluation["data"]
    assert ("sampled from the teacher" in report.evaluation["data"]) == bool(n_logs)
    assert report.fingerprint == callback.report.fingerprint
