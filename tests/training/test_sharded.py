"""FSDP2 and DeepSpeed in two processes, against the same run in one."""

import json
import os
import socket
import subprocess
import sys

import pytest
import sharded_run
import torch
import toys
from transformers import AutoModelForCausalLM

from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report

CASES = ["tied", "untied-resumed", "tied-lora", "untied-lora"]
N_PROCESSES = min(torch.cuda.device_count(), 2) or 2


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", N_PROCESSES]
    command += ["--master_addr", "127.0.0.1", "--master_port", port, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(list(map(str, command)), env=os.environ | loopback, check=True, timeout=900)


@pytest.mark.parametrize(
    "kind", ["fsdp2", *(pytest.param(kind, marks=pytest.mark.deepspeed) for kind in ("zero2", "zero3"))]
)
def test_a_sharded_run_matches_an_unsharded_one_and_exports_whole_weights(kind, tmp_path):
    for name in ("tied", "untied"):
        toys.model(tokenizer := toys.tokenizer(), tie_word_embeddings=name == "tied").save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    cases = CASES + ["untied-taught"] * (kind != "zero3")  # There, a teacher must be loaded beforehand.
    launch(sharded_run.__file__, tmp_path, out := tmp_path / "out", kind, *cases)
    for case in cases:
        sharded, folder = json.loads((out / f"{case}-0.json").read_text()), out / case / "0"
        assert_valid(folder)
        logits = AutoModelForCausalLM.from_pretrained(folder)(sharded_run.IDS).logits[0, -1]
        assert logits.tolist() == pytest.approx(sharded["logits"], abs=1e-4), case
        assert not list((out / case).glob("1/*.safetensors"))

        alone = sharded_run.run(tmp_path, tmp_path / "alone" / case, case)
        assert sharded["losses"] == pytest.approx(alone["losses"], abs=1e-3), case
        ours, theirs = (stored_report(str(each)).quality for each in (folder, tmp_path / "alone" / case))
        assert ours["bits_per_byte"] == pytest.approx(theirs["bits_per_byte"], abs=0.01), case


WAITER = """
import datetime, os, time, pytest, torch.distributed as dist
from vocabx_hf.training.processes import run_on_main
dist.init_process_group("gloo")
run_on_main(int)
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
assert run_on_main(lambda: time.sleep(1) or "done") == "done"
with pytest.raises((ZeroDivisionError, ValueError), match="division by zero"):
    run_on_main(lambda: 1 / 0)
os._exit(0)  # Gloo's threads may abort an interpreter that shuts down right after a collective.
"""


def test_processes_outwait_the_training_groups_timeout_and_share_an_error(tmp_path):
    (tmp_path / "wait.py").write_text(WAITER)
    launch(tmp_path / "wait.py")
