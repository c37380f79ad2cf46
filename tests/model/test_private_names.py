"""What the model layer relies on in torch and transformers beyond their documented names."""

from pathlib import Path

import pytest
import torch
import toys
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from vocabx_hf.model import upstream

CPU_INFO = Path("/proc/cpuinfo")


@pytest.mark.skipif(not CPU_INFO.exists(), reason="Only Linux lists the CPU's instructions")
def test_bfloat16_is_found_where_the_cpu_has_it():
    assert upstream.cpu_has_bfloat16() == ("avx512_bf16" in CPU_INFO.read_text())


def test_a_wrapped_module_is_held_under_a_known_name():
    wrappers = [wrap(torch.nn.Linear(1, 1)) for wrap in (checkpoint_wrapper, torch.compile)]
    assert tuple(name for wrapper in wrappers for name, _ in wrapper.named_children()) == upstream.WRAPPED_MODULE_NAMES


def test_quantising_adds_only_known_settings_to_a_config(base_folder):
    pytest.importorskip("bitsandbytes")
    plain = LlamaForCausalLM.from_pretrained(base_folder)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = LlamaForCausalLM.from_pretrained(base_folder, quantization_config=settings, device_map="cpu")
    added = vars(quantised.config).keys() - vars(plain.config).keys()
    assert {"quantization_config"} <= added <= set(upstream.LOADING_SETTINGS)


def test_the_modules_kept_in_float32_are_those_that_loading_keeps(tmp_path):
    class Exacting(LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ["up_proj"]  # noqa: RUF012

    plain = toys.model(toys.tokenizer())
    plain.save_pretrained(tmp_path)
    model = Exacting.from_pretrained(tmp_path, dtype="bfloat16")
    kept = {name.split(".")[-2] for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    assert set(upstream.modules_kept_in_float32(model)) == kept == {"up_proj"}
    assert not upstream.modules_kept_in_float32(plain)
