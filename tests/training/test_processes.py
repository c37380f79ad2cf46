"""Checkpoints, several processes, and the examples: what needs a process of its own."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import checkpointed_run
import pytest
import torch.distributed as dist

from vocabx_hf import VocabXError
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.training import processes

EXAMPLES = Path(__file__).parents[2] / "examples"
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def launch(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # `--cpu` would start one process. This starts two, and they find that there is no GPU.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), script, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=300)


@pytest.mark.parametrize("kind", ["full", "lora", "renamed"])
def test_resuming_after_a_kill_gives_the_same_losses_and_the_same_best_model(kind, tmp_path, monkeypatch):
    if kind == "full":
        killed = subprocess.run([sys.executable, checkpointed_run.__file__, tmp_path, "kill", kind])
        assert killed.returncode == -signal.SIGKILL
    else:  # A process takes longer to start than all the rest.
        monkeypatch.setattr(checkpointed_run.Kill, "kill", sys.exit)
        with pytest.raises(SystemExit):
            checkpointed_run.run(tmp_path / kind, kind, "kill")
    # The options are not those that it began with.
    resumed = checkpointed_run.run(tmp_path / kind, kind, "resume", vocab_size=640, max_macros=3)
    assert resumed == checkpointed_run.run(tmp_path / "b", kind, "whole")
    best, last = resumed["losses"][2], resumed["losses"][-1]
    assert resumed["final"] == pytest.approx(best, abs=1e-4) != last
    assert_valid(tmp_path / kind)


def test_a_controls_checkpoint_is_refused(tmp_path):
    checkpointed_run.run(tmp_path, "full", "whole", method="none", vocab_size=None)
    with pytest.raises(VocabXError, match="another vocabulary"):
        checkpointed_run.run(tmp_path, "full", "resume")


def test_one_rank_builds_the_vocabulary_and_all_end_with_equal_weights(tmp_path):
    launch(checkpointed_run.__file__, tmp_path, "whole", "full", "full-stages", "lora-stages")
    for folder, n_builds in ((tmp_path / "full", 1), (tmp_path / "full-stages", 2), (tmp_path / "lora-stages", 2)):
        (first, n_first), (second, n_second) = (json.loads((folder / f"rank{i}.json").read_text()) for i in (0, 1))
        assert first["weights"] == second["weights"]
        assert (n_first, n_second) == (n_builds, 0)
        assert_valid(folder)


@pytest.mark.parametrize("end", [dist.destroy_process_group, processes._end_patient_group])
def test_the_group_for_waiting_ends_before_python_does(end, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = weakref.ref(processes._patient_group())
        assert processes._patient_group() is group()
        end()
        assert group() is None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.parametrize("name", ["full_finetune.py", "lora.py", "multi_process.py"])
def test_each_example_leaves_a_sound_folder(name, base_folder, data_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    arguments = [EXAMPLES / name, base_folder, data_file, tmp_path]
    if name == "multi_process.py":
        launch(*arguments)
    else:
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(EXAMPLES / name, run_name="__main__")
    assert_valid(tmp_path)


def test_the_grader_example_halves_its_answers(base_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["grader.py", str(base_folder), str(tmp_path)])
    runpy.run_path(EXAMPLES / "grader.py")
    assert_valid(tmp_path)
    assert saving(stored_report(str(tmp_path)).tokens["fields"]["assistant"]) > 0.5
