"""An export keeps a model's layers for multi-token prediction, or its config stops naming them."""

import json

import pytest
import torch
import toys
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from vocabx_hf import VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.folders.draft_layers import lacks_draft_layers, without_draft_layers
from vocabx_hf.model import saving
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.training.saving.export import export_model

QWEN = {"layer_types": ["full_attention"], "mtp_num_hidden_layers": 1}
DRAFTS = {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.mlp.up_proj.weight": torch.randn(48, 32)}
COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")


@pytest.fixture(scope="module")
def new():
    return VocabXTokenizerTrainer(toys.tokenizer(), vocab_size=768).train_from_iterator(toys.tickets(30))


def swapped_from(folder, new, drafts, model_type="qwen3_5_text", settings=QWEN, shard=None):
    base = toys.tokenizer()
    toys.model(base, model_type, **settings).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    if shard:
        (folder / "model.safetensors").rename(folder / "first.safetensors")
        save_file(drafts, folder / shard, {"format": "pt"})
        files = dict.fromkeys(weights, "first.safetensors") | dict.fromkeys(drafts, shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    else:
        save_file(weights | drafts, folder / "model.safetensors", {"format": "pt"})
    return resize_and_remap_embeddings(AutoModelForCausalLM.from_pretrained(folder), base, new)


def exported(model, tokenizer, folder):
    """The draft layers in the export, and the counts of them in its config."""
    export_model(model, tokenizer, None, folder)
    assert_valid(folder)
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    counts = {config[name] for name in COUNTS if name in config}
    return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}, counts


@pytest.mark.parametrize("shard", [None, "second.safetensors"])
def test_qwens_layers_outlast_an_export_and_the_export_of_that(shard, new, tmp_path, monkeypatch, caplog):
    if shard:
        monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    model = swapped_from(tmp_path / "base", new, DRAFTS, shard=shard)
    for folder in (tmp_path / "first", tmp_path / "second"):
        drafts, counts = exported(model, new, folder)
        torch.testing.assert_close(drafts, DRAFTS, atol=0, rtol=0)
        assert counts == {1}
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert "multi-token" not in caplog.text


@pytest.mark.parametrize(
    "extra",
    [
        {"mtp.embed_tokens.weight": torch.zeros(len(toys.tokenizer()), 32)},
        {"mtp.layers.0.mlp.down_proj.weight": torch.zeros(32, 48).to(torch.float8_e4m3fn)},
    ],
    ids=["with the base's ids", "quantised"],
)
def test_layers_that_would_not_fit_are_left_out_whole(extra, new, tmp_path, caplog):
    model = swapped_from(tmp_path / "base", new, DRAFTS | extra)
    assert exported(model, new, tmp_path / "out") == ({}, {0})
    assert "multi-token prediction" in caplog.text


def test_a_base_that_can_no_longer_be_read_costs_the_layers_and_not_the_model(new, tmp_path, caplog):
    model = swapped_from(tmp_path / "base", new, DRAFTS)
    (tmp_path / "base" / "model.safetensors").unlink()
    (tmp_path / "base" / "model.safetensors").write_text("Damaged")
    assert exported(model, new, tmp_path / "out") == ({}, {0})
    assert "could not be read" in caplog.text


def test_another_family_is_saved_with_a_config_that_names_none(new, tmp_path, caplog):
    model = swapped_from(tmp_path / "base", new, {}, "glm4_moe", {"num_nextn_predict_layers": 1})
    assert exported(model, new, tmp_path / "out") == ({}, {0})
    assert "multi-token prediction" in caplog.text
    assert model.config.num_nextn_predict_layers == 1


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("deepseek_v3", "num_nextn_predict_layers"),
        ("nemotron_h", "num_nextn_predict_layers"),
        ("mellum", "num_mtp_layers"),
        ("qwen4_moe_text", "mtp_num_hidden_layers"),
    ],
)
def test_a_cleared_config_loads_with_no_draft_layers(model_type, name, tmp_path):
    config = AutoConfig.for_model(model_type, **{name: 1})
    stored = json.loads(config.to_json_string())
    assert lacks_draft_layers(stored, ["model.layers.0.mlp.up_proj.weight"])
    (tmp_path / "config.json").write_text(json.dumps(without_draft_layers(stored)))
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert not any(getattr(loaded, count, 0) for count in COUNTS)


def test_layers_are_found_under_a_prefix_or_after_the_last():
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    assert not lacks_draft_layers(config, ["model.layers.2.eh_proj.weight"])
    assert not lacks_draft_layers(config, ["model.mtp_block.0.norm.weight"])
    assert lacks_draft_layers(config, ["model.layers.1.mlp.up_proj.weight", "vision_tower.layers.2.mlp.weight"])
