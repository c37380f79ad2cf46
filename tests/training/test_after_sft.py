"""What happens to an adapted folder later: other trainers, other tools, and other data."""

import json
import shutil

import pytest
import torch
import toys
import trl
from datasets import Dataset
from peft import LoraConfig
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.loading import stored_report

EXAMPLES = toys.completions(toys.tickets(8, seed=2))
WRONG = [{"role": "assistant", "content": "No."}]
# name: (examples, settings, the trainer's keywords)
TRAINERS = {
    "DPO": ([{"prompt": e["prompt"], "chosen": e["completion"], "rejected": WRONG} for e in EXAMPLES], {}, {}),
    "KTO": ([{**e, "label": i % 2 == 0} for i, e in enumerate(EXAMPLES)], {}, {}),
    "GRPO": (
        [{"prompt": e["prompt"]} for e in EXAMPLES],
        {"num_generations": 2, "max_completion_length": 4},
        {"reward_funcs": lambda completions, **_: [float(len(str(each))) for each in completions]},
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A `qwen2` model, whose tokenizer needs a file of its own, with a measured quality."""
    folder, tokenizer = tmp_path_factory.mktemp("trained"), toys.tokenizer()
    sft(toys.model(tokenizer, "qwen2"), tokenizer, toys.tickets(), config(folder), callbacks=[VocabXCallback()]).train()
    report = stored_report(str(folder))
    report.quality = {"basis": "measured", "data": "made up", "control": None, "bits_per_byte": 1.0}
    report.save(folder)
    return folder


def other_trainer(name, model, folder, **keywords):
    examples, settings, own = TRAINERS[name]
    args = config(folder, getattr(trl, f"{name}Config"), max_steps=2, **settings)
    return getattr(trl, f"{name}Trainer")(
        str(model), args=args, train_dataset=Dataset.from_list(examples), **own, **keywords
    )


@pytest.mark.parametrize(("name", "lora"), [("DPO", False), ("DPO", True), ("KTO", False), ("GRPO", True)])
def test_other_trainers_take_the_callback_and_leave_a_complete_folder(name, lora, trained, tmp_path):
    peft_config = LoraConfig(r=2, target_modules="all-linear") if lora else None
    trainer = other_trainer(name, trained, tmp_path, peft_config=peft_config, callbacks=[VocabXCallback()])
    trainer.train()
    assert_valid(tmp_path)
    assert {path.name for path in trained.iterdir()} <= {path.name for path in tmp_path.iterdir()}
    ids = torch.arange(20)[None]
    before, after = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in (trained, tmp_path))
    torch.testing.assert_close(after, trainer.model.eval()(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(before, after)
    assert stored_report(str(tmp_path)).quality is None
    assert f"- {name.lower()}\n" in (tmp_path / "README.md").read_text()


def test_other_trainers_refuse_a_model_or_a_reference_with_the_old_vocabulary(trained, base_folder, tmp_path):
    with pytest.raises(VocabXError, match="Only TRL's SFTTrainer can learn"):
        other_trainer("DPO", base_folder, tmp_path, callbacks=[VocabXCallback()])
    reference = AutoModelForCausalLM.from_pretrained(base_folder)
    with pytest.raises(VocabXError, match="reference model"):
        other_trainer("DPO", trained, tmp_path, ref_model=reference, callbacks=[VocabXCallback()]).train()


@pytest.mark.parametrize(("in_place", "fault"), [(False, "which is missing"), (True, "describes other weights")])
def test_verify_notices_and_repair_mends_what_another_tool_saved(in_place, fault, trained, vocabx, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "out") if in_place else tmp_path / "out"
    trainer = other_trainer("DPO", trained, folder)
    trainer.train()
    trainer.save_model()
    weights = (folder / "model.safetensors").read_bytes()
    code, out, _ = vocabx("verify", folder)
    assert (code, fault in out) == (1, True)
    assert vocabx("repair", folder, "--from", trained)[0] == 0
    assert vocabx("verify", folder)[0] == 0
    assert (stored_report(str(folder)).quality, (folder / "model.safetensors").read_bytes()) == (None, weights)


def test_repair_restores_a_tokenizer_that_was_saved_over_and_refuses_another_vocabulary(
    trained, adapted_folder, vocabx, tmp_path
):
    toys.tokenizer().save_pretrained(folder := shutil.copytree(trained, tmp_path / "out"))
    assert "nothing was changed" in vocabx("repair", folder, "--from", adapted_folder)[2]
    assert vocabx("repair", folder, "--from", trained)[0] == 0
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == AutoTokenizer.from_pretrained(trained).get_vocab()
    assert stored_report(str(folder)).quality == stored_report(str(trained)).quality


def next_month():
    answer = {"queue": "DataProtection", "priority": 40, "deadline": "within the week"}
    return [toys.chat(f"Please erase the file of client {i}.", json.dumps(answer)) for i in range(20)]


def test_training_without_growth_measures_the_new_data_and_names_what_has_no_token(trained, tmp_path, caplog):
    callback = VocabXCallback(disabled_steps=["growth"])
    sft(str(trained), None, next_month(), config(tmp_path), callbacks=[callback]).train()
    old, new = (stored_report(str(folder)).tokens for folder in (trained, tmp_path))
    answers = [example["messages"][-1]["content"] for example in next_month()]
    n_before, n_after = (
        sum(len(tokenizer.tokenize(answer)) + 1 for answer in answers)
        for tokenizer in (toys.tokenizer(), AutoTokenizer.from_pretrained(tmp_path))
    )
    assert saving(new["fields"]["assistant"]) == pytest.approx(1 - n_after / n_before, abs=0.03)
    assert saving(new["fields"]["assistant"]) < saving(old["fields"]["assistant"]) - 0.1
    assert all(words in caplog.text for words in ('"DataProtection" of "queue"', 'keys have no token: "deadline".'))
    card = (tmp_path / "README.md").read_text()
    assert ("20 examples of the new data" in card, "DataProtection" in card) == (True, False)


def test_more_of_the_same_data_brings_no_warning(trained, tmp_path, caplog):
    sft(
        str(trained),
        None,
        toys.tickets(40, seed=5),
        config(tmp_path),
        callbacks=[VocabXCallback(disabled_steps=["growth"])],
    )
    assert "of the new data" in caplog.text
    assert "In the new data" not in caplog.text


def test_analyze_shows_the_drift_of_an_adapted_folder(trained, vocabx, tmp_path):
    data = toys.write_examples(tmp_path / "next.jsonl", next_month())
    code, out, err = vocabx("analyze", "--model", trained, "--data", data)
    assert (code, "20 examples of the new data" in out, '"DataProtection" of "queue"' in err) == (0, True, True)
