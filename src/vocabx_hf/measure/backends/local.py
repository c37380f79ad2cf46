"""What the engines that run on this machine share, and the simplest of them: transformers' `generate`."""

import sys
import time
from importlib.metadata import PackageNotFoundError, version
from statistics import median
from typing import Any

import psutil
import torch
from transformers import AutoConfig

from vocabx_hf.corpus.examples.images import encode_with_images
from vocabx_hf.measure.backends import Backend, Batch, Completion, Engine, Request, outcome_of
from vocabx_hf.measure.generation import generate_from_inputs, left_padded, stop_ids
from vocabx_hf.model.hardware import has_fast_bfloat16
from vocabx_hf.model.loading import load_model
from vocabx_hf.tokenizer.loading import load_processor, tokenizer_of

N_SPECULATED_TOKENS = 5
MAX_NGRAM = 3


class LocalBackend(Backend):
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
            device = torch.cuda.get_device_name()
            peak = torch.cuda.max_memory_allocated()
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
        return median(times) / (batch_size * len(head))


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Clock:
    """A streamer that notes when each token came. The first thing put is the prompt."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.seconds: list[float] = []
        self._has_prompt = False

    def put(self, ids: Any) -> None:
        if self._has_prompt:
            self.seconds += [time.perf_counter() - self.start] * (ids.shape[1] if ids.ndim > 1 else 1)
        self._has_prompt = True

    def end(self) -> None:
        pass


class TransformersBackend(LocalBackend):
    """A batch is static: it lasts as long as its longest answer."""

    package = "transformers"

    def __init__(self, name: str, engine: Engine) -> None:
        super().__init__(name)
        self._model = load_model(name, self.dtype).to(self.device)
        lookup = {"prompt_lookup_num_tokens": N_SPECULATED_TOKENS, "max_matching_ngram_size": MAX_NGRAM}
        self._settings = lookup if engine.speculation else {}

    def run(self, requests: list[Request]) -> Batch:
        clock = _Clock()
        limit = max(request.max_tokens for request in requests)
        settings = {"min_new_tokens": limit} if requests[0].forced else self._settings
        stops = stop_ids(self._model, self.tokenizer)
        if any(request.images for request in requests):
            prompts, images = [each.prompt for each in requests], [each.images for each in requests]
            inputs = encode_with_images(self.processor, prompts, images)
        else:
            inputs = left_padded([self.ids_of(request.prompt, request.chat) for request in requests], stops[0])
        answers = generate_from_inputs(self._model, inputs, stops, limit, streamer=clock, **settings)

        completions = []
        for n_prompt_tokens, ids in zip(inputs["attention_mask"].sum(dim=1).tolist(), answers, strict=True):
            stopped = ids[-1] in stops
            text = self.tokenizer.decode(ids[: len(ids) - stopped])
            done = clock.seconds[len(ids) - 1]
            first = clock.seconds[0]
            outcome = outcome_of(text, "stop" if stopped else "length")
            completions.append(Completion(outcome, text, n_prompt_tokens, 0, len(ids), done, first))
        return Batch(time.perf_counter() - clock.start, completions)
