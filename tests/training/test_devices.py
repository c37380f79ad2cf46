"""The set-ups that people train with, on the best device at hand. `make test-gpu` runs these on a GPU."""

import pytest
import torch
import toys
from peft import LoraConfig
from trainers import config, losses, sft
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from vocabx_hf import VocabXCallback, evaluate
from vocabx_hf.publish.verify import assert_valid

pytestmark = pytest.mark.gpu

GPU = torch.cuda.is_available()
ROWS = toys.completions(toys.tickets(60))
IDS = torch.arange(600, 640)[None]


@pytest.mark.parametrize("taught", [False, True], ids=["alone", "with a teacher"])
@pytest.mark.parametrize(
    ("dtype", "adapter", "settings"),
    [
        ("float32", None, {}),
        ("float32", None, {"bf16": True, "gradient_checkpointing": True, "packing": True}),
        ("bfloat16", "lora", {"bf16": True}),
        ("float16", "lora", {"fp16": GPU}),
        ("bfloat16", "qlora", {"bf16": True}),
    ],
)
def test_the_export_gives_the_trained_models_logits(dtype, adapter, settings, taught, base_folder, tmp_path):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    loading = {"dtype": dtype, **({"quantization_config": four_bits} if adapter == "qlora" else {})}
    trainer = sft(
        str(base_folder),
        None,
        ROWS,
        config(tmp_path, use_cpu=not GPU, model_init_kwargs=loading, **settings),
        callbacks=[VocabXCallback(teacher=base_folder if taught else None)],
        peft_config=adapter and LoraConfig(r=4, target_modules="all-linear"),
    )
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0]
    assert_valid(tmp_path)
    expected = trainer.model.eval()(input_ids=IDS.to(trainer.args.device)).logits.float().cpu()
    found = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")(IDS).logits
    torch.testing.assert_close(found, expected, atol=0.05 if settings else 1e-3, rtol=0)
    assert evaluate(base_folder, tmp_path, toys.tickets(3, seed=1), max_new_tokens=4)["answers"] == 3
