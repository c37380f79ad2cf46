"""Random weights of Qwen3-4B's shape, from training to `vocabx bench`. Without a GPU, the model is a tiny one."""

import gc
import json
import shutil

import pytest
import torch
import toys
from peft import LoraConfig
from trainers import config, losses, sft

from vocabx_hf import VocabXCallback
from vocabx_hf.publish.verify import assert_valid

pytestmark = pytest.mark.gpu

N_GPUS = torch.cuda.device_count()
QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# Weights, gradients and Adam's two moments, each in 2 bytes, with room for activations.
FULL_TRAINING_BYTES = 40e9


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen3"), toys.tokenizer()
    with torch.device("cuda" if N_GPUS else "cpu"):
        toys.model(tokenizer, "qwen3", dtype="bfloat16", **(QWEN3_4B if N_GPUS else {})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("n_devices", [1, 2] if N_GPUS > 1 else [1])
@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "LoRA"])
def test_it_trains_in_bfloat16_exports_and_is_timed(with_lora, n_devices, base, vocabx, tmp_path):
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
        callbacks=[VocabXCallback()],
        peft_config=LoraConfig(r=16, target_modules="all-linear") if with_lora else None,
    )
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0]
    del trainer  # `bench` loads both models in other processes.
    gc.collect()
    torch.cuda.empty_cache()

    assert_valid(out)
    data = toys.write_examples(tmp_path / "test.jsonl", toys.tickets(16, seed=1))
    sizes = ("--batch-size", 16, "--requests", 16, "--repeats", 1, "--max-tokens", 8)
    code, output, _ = vocabx("bench", "--control", base, "--adapted", out, "--data", data, *sizes, "--json")
    (result,) = json.loads(output)
    assert (code, result["finished"], result["adapted"]["outcomes"]["failed"]) == (0, True, 0)
    shutil.rmtree(out)
