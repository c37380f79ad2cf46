"""An adapter with trainable tokens, as plain LoRA."""

import pytest
import torch
import toys
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from trainers import config, sft
from transformers import AutoModelForCausalLM

from vocabx_hf import VocabXCallback

ROWS = toys.tickets(30)


def adapter_of(base, folder, **settings):
    lora = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", **settings)
    trainer = sft(str(base), None, ROWS, config(folder / "run"), peft_config=lora, callbacks=[VocabXCallback()])
    trainer.train()
    trainer.model.save_pretrained(folder / "adapter")
    return trainer.model.eval()


@pytest.mark.parametrize(("tied", "use_rslora"), [(True, False), (False, True)])
def test_it_gives_the_adapters_logits_on_the_swapped_base(tied, use_rslora, vocabx, tmp_path):
    base, swapped, tokenizer = tmp_path / "base", tmp_path / "swapped", toys.tokenizer()
    toys.model(tokenizer, tie_word_embeddings=tied).save_pretrained(base)
    tokenizer.save_pretrained(base)
    trained = adapter_of(base, tmp_path, use_rslora=use_rslora)

    words = "export", tmp_path / "adapter", "--format", "lora", "-o", tmp_path / "plain"
    assert "--epochs 0" in vocabx(*words)[2]
    data = toys.write_examples(tmp_path / "data.jsonl", ROWS)
    vocabx("adapt", "--model", base, "--data", data, "--vocabulary", words[1], "--epochs", 0, "-o", swapped)
    assert vocabx(*words, "--base", swapped)[0] == 0

    assert all(".lora_" in name for name in load_file(tmp_path / "plain" / "adapter_model.safetensors"))
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(swapped), tmp_path / "plain")
    ids = torch.arange(plain.config.vocab_size)[None]
    torch.testing.assert_close(plain(ids).logits, trained(ids).logits, atol=1e-4, rtol=0)


def test_an_adapter_that_trained_a_whole_matrix_is_refused(adapted_folder, vocabx, tmp_path):
    adapter_of(adapted_folder, tmp_path, modules_to_save=["embed_tokens"])
    code, _, error = vocabx("export", tmp_path / "adapter", "--format", "lora", "-o", tmp_path / "plain")
    assert (code, "--format merged" in error, (tmp_path / "plain").exists()) == (2, True, False)
