import weakref
from types import SimpleNamespace

import pytest
import torch
import toys
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from trainers import config, sft
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen3Config

from vocabx_hf import VocabXCallback
from vocabx_hf.model import saving
from vocabx_hf.model.remap import new_ids
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.training.embeddings.lora import EmbeddingRequest, train_embeddings

TABLES = ["embed_tokens", "lm_head"]
UNTIED = {"tie_word_embeddings": False}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("given", ["config", "config with tables", "wrapped model"])
def test_new_rows_train_and_the_export_is_merged_with_the_same_logits(tied, given, tmp_path):
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer, tie_word_embeddings=tied)
    tables = list(TABLES) if given == "config with tables" else None
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=tables, task_type="CAUSAL_LM")
    wrapped, keywords = (
        (get_peft_model(model, lora), {}) if given == "wrapped model" else (model, {"peft_config": lora})
    )
    callbacks = [VocabXCallback(vocab_size=1024, own_answers=False)]
    trainer = sft(wrapped, tokenizer, toys.tickets(60), config(tmp_path), callbacks=callbacks, **keywords)
    ids = torch.tensor([tokenizer.encode('{"queue": "BillingDispute"')])
    before = [table.weight[ids[0, 0]].clone() for table in (model.get_input_embeddings(), model.lm_head)]
    trainer.train()
    trainer.save_model()
    trainer.model.save_pretrained(tmp_path)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for row, table in zip(before, (loaded.get_input_embeddings(), loaded.lm_head), strict=True):
        assert not torch.equal(table.weight[ids[0, 0]], row)
    logits = trainer.model.eval()(ids).logits
    torch.testing.assert_close(loaded(ids).logits, logits, atol=1e-5, rtol=1e-4)
    with trainer.model.disable_adapter():
        assert not torch.allclose(trainer.model(ids).logits, logits, atol=1e-4)
    assert not any("lora" in name for name in loaded.state_dict())
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert lora.modules_to_save == tables
    assert (tmp_path / "adapter" / "adapter_config.json").exists()
    assert_valid(tmp_path)


def lora_trainer(model, folder, tokenizer=None, settings=None, **lora):
    lora = LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | lora)
    args, callbacks = config(folder, **settings or {}), [VocabXCallback(vocab_size=1024, own_answers=False)]
    return sft(model, tokenizer, toys.tickets(60), args, peft_config=lora, callbacks=callbacks)


def saved_base(folder, model_type="llama", **changes):
    tokenizer = toys.tokenizer()
    toys.model(tokenizer, model_type, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_exported(trainer, folder, tolerance=1e-4):
    ids = torch.tensor([trainer.processing_class.encode(toys.texts(toys.tickets(1))[0])])
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits, atol=tolerance, rtol=0)
    assert not hasattr(loaded.config, "quantization_config")
    assert_valid(folder)
    return loaded


def changed_rows(before, after):
    return set((before != after).any(dim=1).nonzero().flatten().tolist())


@pytest.mark.parametrize("tied", [True, False])
def test_only_the_new_tokens_and_those_that_the_script_names_train(tied, tmp_path):
    tokenizer = toys.tokenizer()
    model, named = toys.model(tokenizer, tie_word_embeddings=tied), [tokenizer.eos_token_id]
    trainer = lora_trainer(model, tmp_path, tokenizer, trainable_token_indices=named)
    new, before = set(new_ids(model)), [table.weight.clone() for table in (model.model.embed_tokens, model.lm_head)]
    trained = [p.numel() for name, p in model.named_parameters() if p.requires_grad and "lora" not in name]
    assert sum(trained) == 32 * (len(new) * (2 - tied) + 1)
    trainer.train()
    loaded = assert_exported(trainer, tmp_path)
    assert changed_rows(before[0], loaded.model.embed_tokens.weight) - new == {tokenizer.eos_token_id}
    assert changed_rows(before[1], loaded.lm_head.weight) == new | ({tokenizer.eos_token_id} if tied else set())


@pytest.mark.parametrize(
    ("model_type", "changes", "lora"),
    [
        ("llama", {}, {}),
        ("phi", UNTIED, {"use_dora": True}),
        ("gemma3_text", {}, {"modules_to_save": ["model.norm"]}),
        ("llama", UNTIED, {"modules_to_save": ["lm_head"]}),
        ("gpt2", {}, {}),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}, {}),
    ],
)
def test_an_adapter_merges_later_and_does_not_load_on_the_original_base(model_type, changes, lora, vocabx, tmp_path):
    base = saved_base(tmp_path / "base", model_type, **changes)
    trainer = lora_trainer(base, tmp_path / "out", **lora)
    trainer.train()
    assert_exported(trainer, tmp_path / "out")
    trainer.model.save_pretrained(adapter := tmp_path / "adapter")
    if "lm_head" not in lora.get("modules_to_save", ()):
        assert all(
            len(tensor) < 1024
            for name, tensor in load_file(adapter / "adapter_model.safetensors").items()
            if "bias" not in name
        )
    assert vocabx("export", adapter, "--format", "merged", "-o", tmp_path / "merged")[0] == 0
    assert_exported(trainer, tmp_path / "merged")
    with pytest.raises(RuntimeError, match="size mismatch"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(adapter)


@pytest.mark.parametrize(("given", "tied"), [("4 bits", True), ("checkpoint", False), ("8 bits", False)])
def test_qlora_exports_plain_weights_now_and_later_that_give_its_logits(given, tied, vocabx, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    base = saved_base(tmp_path / "base", tie_word_embeddings=tied, hidden_size=64, intermediate_size=64, head_dim=32)
    bits = {"load_in_8bit": True} if given == "8 bits" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    loading = {"quantization_config": BitsAndBytesConfig(**bits)}
    if given == "checkpoint":
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **loading).save_pretrained(base)
        loading = {}
    settings = {"model_init_kwargs": loading}
    trainer = lora_trainer(base, tmp_path / "out", settings=settings)
    trainer.train()
    trainer.evaluate(trainer.train_dataset.select([0]))
    trainer.save_model(tmp_path / "evaluated")
    assert trainer.model.is_quantized
    trainer.model.save_pretrained(tmp_path / "adapter")
    assert vocabx("export", tmp_path / "adapter", "--format", "merged", "-o", tmp_path / "later")[0] == 0
    for weights in trainer.model.parameters():  # TRL may compute the adapter in bfloat16. This changes no value.
        if weights.dtype == torch.bfloat16:
            weights.data = weights.data.float()
    # 8-bit layers round their inputs too, which plain weights do not. They spare outliers: make all inputs so.
    for module in trainer.model.modules():
        if isinstance(module, bitsandbytes.nn.Linear8bitLt):
            module.state.threshold = 1e-9
    now, later = (
        assert_exported(trainer, tmp_path / name, 0.005 if given == "8 bits" else 1e-4)
        for name in ("evaluated", "later")
    )
    torch.testing.assert_close(now.state_dict(), later.state_dict())


def test_a_large_model_is_merged_in_parts_and_shards_and_stays_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 1)
    monkeypatch.setattr(saving, "SHARD_BYTES", 150_000)
    trainer = lora_trainer(saved_base(tmp_path / "base", num_hidden_layers=3, **UNTIED), tmp_path / "out")
    trainer.train()
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    alive, most, read = weakref.WeakValueDictionary(), [], saving.plain_tensors

    def watched(model):
        for name, tensor in read(model):
            alive[name] = tensor
            most.append(len(alive))
            yield name, tensor

    monkeypatch.setattr(saving, "plain_tensors", watched)
    trainer.save_model(tmp_path / "again")
    assert max(most) < 0.7 * len(most)
    assert len(list((tmp_path / "again").glob("model-*.safetensors"))) > 1
    assert_exported(trainer, tmp_path / "again")
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("tables", [None, TABLES])
def test_float16_weights_leave_the_gradient_scaler_only_float32_to_train(tables, tmp_path):
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer).half()
    lora_trainer(model, tmp_path, tokenizer, {"fp16": True}, modules_to_save=tables).train()
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.float16}


def test_on_the_shape_of_qwen3_8b_200_new_tokens_add_under_a_tenth_to_lora():
    shape = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32}
    metadata = {"fingerprint": "00", "untrained_rows": {"spans": [[65_000, 65_200]]}}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            Qwen3Config(vocab_size=65_536, num_key_value_heads=8, vocabx=metadata, **shape)
        )
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    plain = model.get_nb_trainable_parameters()[0]
    trainer = SimpleNamespace(
        model=model, optimizer=None, is_fsdp_enabled=False, args=SimpleNamespace(deepspeed_plugin=None)
    )
    train_embeddings(trainer, toys.tokenizer(), EmbeddingRequest())
    assert (plain, model.get_nb_trainable_parameters()[0] - plain) == (43_646_976, 2 * 200 * 4096)
