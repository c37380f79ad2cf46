"""The recipe of docs/trl.md, in a real LLaMA-Factory. Run with `make test-llama-factory`."""

import json
import os
import subprocess

import pytest
import torch
import toys
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.llama_factory

TAGS = {f"{name}_tag": name for name in ("role", "content", "system", "user", "assistant")}
LORA = {"finetuning_type": "lora", "lora_target": "all"}
WITH_EMBEDDINGS = {**LORA, "additional_target": "embed_tokens,lm_head"}


def llama_factory(command, folder, **settings):
    (file := folder / f"{command}.yaml").write_text(yaml.safe_dump({"template": "chatml", **settings}))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    subprocess.run([os.environ["LLAMA_FACTORY"], command, file], check=True, cwd=folder, env=environment)


def train(vocabx, data_file, folder, tied, settings):
    """Leaves the folders `swapped` and `trained`, and under LoRA `adapter`."""
    toys.model(tokenizer := toys.tokenizer(), tie_word_embeddings=tied).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    swap = ["adapt", "--model", folder / "base", "--data", data_file, "--epochs", 0, "-o", folder / "swapped"]
    assert vocabx(*swap)[0] == 0
    listed = {"file_name": str(data_file), "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": TAGS}
    (folder / "dataset_info.json").write_text(json.dumps({"tickets": listed}))
    is_lora = settings["finetuning_type"] == "lora"
    llama_factory(
        "train", folder, model_name_or_path="swapped", stage="sft", do_train=True, dataset="tickets", dataset_dir=".",
        output_dir="adapter" if is_lora else "trained", max_steps=6, learning_rate=0.01, report_to="none", **settings,
    )  # fmt: skip
    if is_lora:
        llama_factory(
            "export", folder, model_name_or_path="swapped", adapter_name_or_path="adapter", export_dir="trained"
        )


@pytest.mark.parametrize(
    ("tied", "settings"), [(True, {"finetuning_type": "full"}), (True, WITH_EMBEDDINGS), (False, WITH_EMBEDDINGS)]
)
def test_the_recipe_ends_in_a_whole_folder(tied, settings, vocabx, data_file, tmp_path):
    train(vocabx, data_file, tmp_path, tied, settings)
    swapped, trained = tmp_path / "swapped", tmp_path / "trained"
    code, out, error = vocabx("repair", trained, "--from", swapped)
    assert code == 0, out + error
    assert vocabx("verify", trained)[0] == 0

    chat = toys.tickets()[0]["messages"]
    before, ids = (
        AutoTokenizer.from_pretrained(each).apply_chat_template(chat, return_tensors="pt")["input_ids"]
        for each in (swapped, trained)
    )
    assert torch.equal(before, ids)
    start, end = map(AutoModelForCausalLM.from_pretrained, (swapped, trained))
    assert end(ids, labels=ids).loss < start(ids, labels=ids).loss
    if (tmp_path / "adapter").exists():
        unmerged = PeftModel.from_pretrained(start, tmp_path / "adapter")
        torch.testing.assert_close(end(ids).logits, unmerged(ids).logits, atol=1e-4, rtol=0)


def test_lora_that_leaves_the_embeddings_out_is_caught(vocabx, data_file, tmp_path):
    train(vocabx, data_file, tmp_path, False, LORA)
    code, out, error = vocabx("repair", tmp_path / "trained", "--from", tmp_path / "swapped")
    assert (code, "never" in out + error) == (2, True)
