"""What the engines that run on this machine share."""

from __future__ import annotations

import sys
import time
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import torch
from transformers import AutoConfig

from vocabx_hf.model.hardware import has_fast_bfloat16
from vocabx_hf.tokenizer.loading import load_processor, tokenizer_of

N_SPECULATED_TOKENS = 5
MAX_NGRAM = 3


class LocalBackend:
    package: str

    def __init__(self, name: str) -> None:
        self.processor = load_processor(name)
        self.tokenizer = tokenizer_of(self.processor)
        self.config = AutoConfig.from_pretrained(name).get_text_config()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.dtype = "bfloat16" if has_fast_bfloat16() else "float32"

    def ids_of(self, prompt: str, chat: bool) -> list[int]:
        return self.tokenizer.encode(prompt, add_special_tokens=not chat)

    def describe(self) -> dict[str, Any]:
        if self.device == "cuda":
            device, peak = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()
        else:
            device = f"CPU, {torch.get_num_threads()} threads"
            peak = _peak_memory()
        try:
            release = version(self.package)
        except PackageNotFoundError:  # A build under another name.
            release = sys.modules[self.package].__version__
        return {"device": device, "dtype": self.dtype, "version": release, "peak_memory_gb": round(peak / 1e9, 2)}

    @torch.no_grad()
    def head_row_seconds(self, batch_size: int) -> float:
        """Times a head of this model's shape alone, since a model's rows cannot be changed as it runs."""
        like = {"device": self.device, "dtype": getattr(torch, self.dtype)}
        head = torch.ones(self.config.vocab_size, self.config.hidden_size, **like)
        hidden = torch.ones(batch_size, self.config.hidden_size, **like)
        times = []
        for _ in range(9):
            start = time.perf_counter()
            torch.nn.functional.linear(hidden, head).argmax(dim=-1).tolist()
            times.append(time.perf_counter() - start)
        return sorted(times)[len(times) // 2] / (batch_size * len(head))

    def close(self) -> None:
        pass


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
