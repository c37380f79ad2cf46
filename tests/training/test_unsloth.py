"""The one added line, in a real Unsloth. Run with `make test-unsloth`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report

pytestmark = pytest.mark.unsloth

SCRIPT = Path(__file__).parents[1] / "unsloth_run.py"


@pytest.mark.parametrize("back_end", ["cpu", "gpu"])
def test_a_notebooks_script_leaves_folders_that_give_the_trained_logits(back_end, base_folder, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    environment |= {"UNSLOTH_ALLOW_CPU": "1"} if back_end == "gpu" else {"UNSLOTH_FORCE_CPU": "1"}
    command = [os.environ["UNSLOTH_PYTHON"], SCRIPT, back_end, base_folder, tmp_path]
    subprocess.run(command, check=True, cwd=tmp_path, env=environment)

    for run in (tmp_path / "full", tmp_path / "lora", tmp_path / "lora-stages"):
        trained = json.loads((run / "trained.json").read_text())
        for folder in (run / "out", run / "merged"):
            assert_valid(folder)
            assert AutoTokenizer.from_pretrained(folder).encode(trained["text"]) == trained["ids"]
            logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([trained["ids"]])).logits[0, -1]
            torch.testing.assert_close(logits, torch.tensor(trained["logits"]), atol=1e-3, rtol=0)
        assert AutoConfig.from_pretrained(run / "out").vocabx["trained_on_other_splits"]
        assert "assistant" in stored_report(str(run / "out")).tokens["fields"]
        assert "vocabx export" in (run / "refusal.txt").read_text()
    assert_valid(tmp_path / "lora-stages" / "out-control")
