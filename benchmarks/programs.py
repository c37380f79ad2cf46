"""Other programs: whether they are installed, and the time and memory that a run of one takes."""

import os
import shutil
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.experiment import BenchmarkError

VOCABX = Path(sys.executable).with_name("vocabx")


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_gb: float


def is_installed(name):
    if name == "vllm":
        return "VOCABX_VLLM_PYTHON" in os.environ
    if name == "unsloth":
        return "UNSLOTH_PYTHON" in os.environ
    if name in ("arctic_inference", "llmcompressor"):
        return find_spec(name) is not None
    # As the tests find it: `llama-server` is in LLAMA_SERVER, or on PATH.
    return name.upper().replace("-", "_") in os.environ or shutil.which(name) is not None


def servers():
    """The tests' module that starts vLLM, llama-server and Ollama on the loopback interface."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    return import_module("servers")


def run_program(*command):
    words = [str(word) for word in command]
    start = time.monotonic()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise BenchmarkError(f"This failed: {' '.join(words)}")
    # Linux gives the peak in units of 1,024 bytes.
    return Finished(output, round(time.monotonic() - start, 2), round(usage.ru_maxrss * 1024 / 1e9, 2))
