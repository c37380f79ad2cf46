"""What earlier releases wrote, in this release. The files never change.

Every release trained the same base on the same examples, which are in the first one's folder.
"""

import json
import shutil
from functools import cache
from pathlib import Path

import gguf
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
from vocabx_hf.tokenizer.manifest import manifest_of
from vocabx_hf.training.token_dropout.batches import BatchResplitter

DATA = Path(__file__).parent / "data"
# Commits 0477ce6, 58beda0 and 974b9f5, and a vocabulary that runtime="llama.cpp" made while that option did something.
RELEASES = [DATA / "format_1", DATA / "release_0_2", DATA / "release_0_3", DATA / "literals"]
BASE = RELEASES[0] / "base"
EXAMPLES = list(map(json.loads, (RELEASES[0] / "examples.jsonl").read_text().splitlines()))


@cache
def expected(release):
    return json.loads((release / "expected.json").read_text())


def for_each(*names):
    folders = [release / name for release in RELEASES for name in names if (release / name).exists()]
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


def assert_ids(folder, stored):
    given = expected(stored.parent)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    assert tokenizer(given["texts"])["input_ids"] == given["ids"][stored.name]


def assert_logits(model, stored):
    given = expected(stored.parent)
    logits = model.eval()(torch.tensor(given["ids"]["swapped"][-1:])).logits[0, -1, ::16]
    assert logits.tolist() == pytest.approx(given["logits"][stored.name], abs=1e-4)


@for_each("built", "swapped", "adapted", "adapted_qwen2", "distilled")
def test_a_folder_verifies_and_gives_the_same_ids_and_logits(stored):
    assert_valid(stored)
    assert_ids(stored, stored)
    if stored.name != "built":
        assert_logits(AutoModelForCausalLM.from_pretrained(stored), stored)


@for_each("built", "swapped", "adapted", "adapted_qwen2", "distilled", "checkpoint_full", "checkpoint_lora")
def test_a_report_opens_whole_and_renders(stored, tmp_path):
    original = (stored / "vocabx_report.json").read_bytes()
    jsonschema.validate(json.loads(original), json_schema())
    write_report(report := stored_report(str(stored)), tmp_path)
    assert (tmp_path / "vocabx_report.json").read_bytes() == original
    assert stored_report(str(tmp_path)).new_tokens == report.new_tokens != []


@for_each("adapter")
def test_an_adapter_loads_on_its_swapped_base_and_merges(stored, vocabx, tmp_path):
    swapped = stored.with_name("swapped")
    assert_logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(swapped), stored), stored)
    assert vocabx("export", stored, "--format", "merged", "--base", swapped, "-o", tmp_path / "out")[0] == 0
    assert_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), stored)


@for_each("checkpoint_lora")
def test_a_lora_checkpoint_merges_into_the_original_base(stored, vocabx, tmp_path):
    assert vocabx("export", stored, "--format", "merged", "--base", BASE, "-o", tmp_path / "out")[0] == 0
    assert_ids(tmp_path / "out", stored)


@pytest.mark.parametrize("options", [{"vocab_size": 512}, {"vocab_size": 768, "preset": "max"}], ids=["same", "other"])
@for_each("checkpoint_full", "checkpoint_lora")
def test_a_checkpoint_resumes_with_its_own_vocabulary_whatever_would_be_learnt(stored, options, tmp_path, monkeypatch):
    # The stored losses are of batches as they were collated, since each release may draw other splits.
    monkeypatch.setattr(BatchResplitter, "__call__", lambda self, batch, step: batch)
    shutil.copytree(stored, tmp_path / "checkpoint-2")
    lora = LoraConfig(r=2, target_modules=["q_proj"]) if "lora" in stored.name else None
    callback, args = VocabXCallback(**options), config(tmp_path, max_steps=4)
    trainer = sft(str(BASE), None, EXAMPLES, args, peft_config=lora, callbacks=[callback])
    trainer.train(resume_from_checkpoint=True)
    # The third loss is the checkpoint's own. The fourth follows a step, which a later release may take differently.
    stored_losses = expected(stored.parent)["losses"][stored.name]
    assert losses(trainer)[:3] == pytest.approx(stored_losses[:3], abs=1e-3)
    assert losses(trainer)[3] == pytest.approx(stored_losses[3], abs=0.05)
    assert_ids(tmp_path, stored)
    assert callback.report.fingerprint == stored_report(str(stored)).fingerprint
    assert_valid(tmp_path)


@for_each("built", "swapped", "adapted_qwen2", "distilled")
def test_training_goes_on_from_a_stored_folder(stored, tmp_path):
    model, options = (BASE, {"vocabulary": stored}) if stored.name == "built" else (stored, {})
    sft(str(model), None, EXAMPLES, config(tmp_path), callbacks=[VocabXCallback(**options)]).train()
    assert_ids(tmp_path, stored)
    assert_valid(tmp_path)


def test_a_vocabulary_with_literals_trains_and_is_exported_with_them(vocabx, tmp_path):
    stored, trained = DATA / "literals" / "built", tmp_path / "trained"
    sft(str(BASE), None, EXAMPLES, config(trained), callbacks=[VocabXCallback(vocabulary=stored)]).train()
    assert vocabx("export", trained, "--format", "gguf", "-o", tmp_path / "model.gguf")[0] == 0
    types = gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.token_type"].contents()
    marked = [i for i, kind in enumerate(types) if kind == gguf.TokenType.USER_DEFINED]
    assert marked == manifest_of(AutoTokenizer.from_pretrained(stored))["literals"] != []
