"""Random weights of Qwen3-4B's shape, from training to `vocabx bench`. Without a GPU, the model is a tiny one."""

import gc
import json
import shutil
from itertools import product

import pytest
import torch
import toys
from peft import LoraConfig
from tokenizers import Tokenizer
from trainers import config, losses, sft
from transformers import PreTrainedTokenizerFast

from vocabx_hf import VocabXCallback
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report

pytestmark = pytest.mark.gpu

N_GPUS = torch.cuda.device_count()
QWEN3_TOKENS = 151_936
QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# Weights, gradients and Adam's two moments, each in 2 bytes, with room for activations.
FULL_TRAINING_BYTES = 40e9


def tokenizer_of_size(n_tokens):
    """The toy's, with rare words added. So there is as much to prune as in a real one."""
    tokenizer = toys.tokenizer()
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    vocab |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    words = [token for token in vocab if token.isascii() and token.isalpha()]
    for left, right in product(words, repeat=2):
        if len(vocab) < n_tokens and left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append([left, right])
    backend = Tokenizer.from_str(json.dumps(spec))
    settings = {"chat_template": tokenizer.chat_template, "model_input_names": tokenizer.model_input_names}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen3"), tokenizer_of_size(QWEN3_TOKENS)
    with torch.device("cuda" if N_GPUS else "cpu"):
        toys.model(tokenizer, "qwen3", dtype="bfloat16", **(QWEN3_4B if N_GPUS else {})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("n_devices", [1, 2] if N_GPUS > 1 else [1])
@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "LoRA"])
def test_it_trains_both_stages_in_bfloat16_exports_and_is_timed(with_lora, n_devices, base, vocabx, tmp_path):
    if N_GPUS and not with_lora and n_devices * torch.cuda.mem_get_info()[1] < FULL_TRAINING_BYTES:
        pytest.skip("Training all the weights needs 40 GB.")
    devices = {"device_map": "auto" if n_devices > 1 else {"": 0}} if N_GPUS else {}
    loading, out = {"dtype": "bfloat16", **devices}, tmp_path / "out"
    rate = {"learning_rate": 1e-4} if N_GPUS else {}
    trainer = sft(
        str(base),
        None,
        toys.completions(toys.tickets(60)),
        config(out, use_cpu=not N_GPUS, bf16=True, model_init_kwargs=loading, **rate),
        callbacks=[VocabXCallback(own_answers=True)],
        peft_config=LoraConfig(r=16, target_modules="all-linear") if with_lora else None,
    )
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0]
    del trainer  # `bench` loads both models in other processes.
    gc.collect()
    torch.cuda.empty_cache()

    assert_valid(out)
    report = stored_report(str(out))
    assert report.evaluation and report.new_tokens
    assert report.rows["after"] < report.rows["before"] == QWEN3_TOKENS
    data = toys.write_examples(tmp_path / "test.jsonl", toys.tickets(16, seed=1))
    sizes = ("--batch-size", 16, "--requests", 16, "--repeats", 1, "--max-tokens", 8)
    code, output, _ = vocabx("bench", "--control", base, "--adapted", out, "--data", data, *sizes, "--json")
    (result,) = json.loads(output)
    assert (code, result["finished"], result["adapted"]["outcomes"]["failed"]) == (0, True, 0)
    for folder in (out, tmp_path / "out-control"):
        shutil.rmtree(folder)
