"""The plugin, in a real Axolotl. Run with `make test-axolotl`."""

import json
import os
import subprocess

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from vocabx_hf.publish.verify import assert_valid

pytestmark = pytest.mark.axolotl

IDS = list(range(600, 640))
# As `axolotl train` does, and then the logits of the model that it returns.
SCRIPT = f"""
import json, torch
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.train import train
cfg = load_cfg("run.yaml")
model, *_ = train(cfg=cfg, dataset_meta=load_datasets(cfg=cfg))
json.dump(model.eval()(input_ids=torch.tensor([{IDS}])).logits[0, -1].tolist(), open("logits.json", "w"))
"""
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)  # They need a GPU.


def axolotl(folder, base, data_file, **changes):
    settings = {
        "base_model": str(base),
        "chat_template": "tokenizer_default",
        "plugins": ["vocabx_hf.training.integrations.axolotl.VocabXPlugin"],
        "datasets": [{"path": str(data_file), "type": "chat_template"}],
        "dataset_num_proc": 1,
        "output_dir": "out",
        "sequence_len": 256,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "max_steps": 20,
        "learning_rate": 0.01,
        "optimizer": "adamw_torch",
        "bf16": False,
        "fp16": False,
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | changes))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "AXOLOTL_DO_NOT_TRACK": "1"}
    command = [os.environ["AXOLOTL_PYTHON"], "-c", SCRIPT]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "LoRA"])
def test_a_swapped_folder_ends_as_one_that_gives_the_trained_logits(settings, vocabx, base_folder, data_file, tmp_path):
    assert (
        vocabx("adapt", "--model", base_folder, "--data", data_file, "--epochs", 0, "-o", tmp_path / "swapped")[0] == 0
    )
    done = axolotl(tmp_path, "swapped", data_file, **settings)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_valid(tmp_path / "out")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.tensor([IDS])).logits[0, -1]
    assert logits.tolist() == pytest.approx(json.loads((tmp_path / "logits.json").read_text()), abs=1e-3)
    assert AutoConfig.from_pretrained(tmp_path / "out").vocabx["trained_on_other_splits"]


def test_a_base_is_refused_with_the_command_that_swaps_it(base_folder, data_file, tmp_path):
    assert f"vocabx adapt --model {base_folder} --data {data_file}" in axolotl(tmp_path, base_folder, data_file).stderr
