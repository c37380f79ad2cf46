"""What format 1's release wrote, in this release. The files never change."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import torch
from peft import LoraConfig, PeftModel
from trainers import config, losses, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import json_schema
from vocabx_hf.tokenizer.loading import stored_report

STORED = Path(__file__).parent / "data" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
EXAMPLES = list(map(json.loads, (STORED / "examples.jsonl").read_text().splitlines()))


def ids_in(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(EXPECTED["texts"])["input_ids"]


def assert_logits(model, name):
    logits = model.eval()(torch.tensor(EXPECTED["ids"]["swapped"][-1:])).logits[0, -1, ::16]
    assert logits.tolist() == pytest.approx(EXPECTED["logits"][name], abs=1e-4)


@pytest.mark.parametrize("name", ["built", "swapped", "adapted", "adapted_qwen2"])
def test_a_folder_verifies_and_gives_the_same_ids_and_logits(name):
    assert_valid(STORED / name)
    assert ids_in(STORED / name) == EXPECTED["ids"][name]
    if name != "built":
        assert_logits(AutoModelForCausalLM.from_pretrained(STORED / name), name)


@pytest.mark.parametrize("name", EXPECTED["ids"])
def test_a_report_opens_whole_and_renders(name, tmp_path):
    original = (STORED / name / "vocabx_report.json").read_bytes()
    jsonschema.validate(json.loads(original), json_schema())
    write_report(report := stored_report(str(STORED / name)), tmp_path)
    assert (tmp_path / "vocabx_report.json").read_bytes() == original
    assert stored_report(str(tmp_path)).new_tokens == report.new_tokens != []


def test_an_adapter_loads_on_its_swapped_base_and_merges(vocabx, tmp_path):
    swapped = STORED / "swapped"
    assert_logits(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(swapped), STORED / "adapter"), "adapter"
    )
    assert vocabx("export", STORED / "adapter", "--format", "merged", "--base", swapped, "-o", tmp_path / "out")[0] == 0
    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), "adapter")


def test_a_lora_checkpoint_merges_into_the_original_base(vocabx, tmp_path):
    flags = ["--format", "merged", "--base", STORED / "base", "-o", tmp_path / "out"]
    assert vocabx("export", STORED / "checkpoint_lora", *flags)[0] == 0
    assert ids_in(tmp_path / "out") == EXPECTED["ids"]["checkpoint_lora"]


@pytest.mark.parametrize("options", [{"vocab_size": 512}, {"vocab_size": 768, "preset": "max"}], ids=["same", "other"])
@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_a_checkpoint_resumes_with_its_own_vocabulary_whatever_would_be_learnt(name, options, tmp_path):
    shutil.copytree(STORED / name, tmp_path / "checkpoint-2")
    lora = LoraConfig(r=2, target_modules=["q_proj"]) if "lora" in name else None
    callback, args = VocabXCallback(**options), config(tmp_path, max_steps=4)
    trainer = sft(str(STORED / "base"), None, EXAMPLES, args, peft_config=lora, callbacks=[callback])
    trainer.train(resume_from_checkpoint=True)
    # The third loss is the checkpoint's own. The fourth follows a step, which a later release may take differently.
    assert losses(trainer)[:3] == pytest.approx(EXPECTED["losses"][name][:3], abs=1e-3)
    assert losses(trainer)[3] == pytest.approx(EXPECTED["losses"][name][3], abs=0.05)
    assert ids_in(tmp_path) == EXPECTED["ids"][name]
    assert callback.report.fingerprint == stored_report(str(STORED / name)).fingerprint
    assert_valid(tmp_path)


@pytest.mark.parametrize(
    ("model", "options"), [("swapped", {}), ("adapted_qwen2", {}), ("base", {"vocabulary": STORED / "built"})]
)
def test_training_goes_on_from_a_stored_folder(model, options, tmp_path):
    sft(str(STORED / model), None, EXAMPLES, config(tmp_path), callbacks=[VocabXCallback(**options)]).train()
    assert ids_in(tmp_path) == EXPECTED["ids"]["built"]
    assert_valid(tmp_path)
