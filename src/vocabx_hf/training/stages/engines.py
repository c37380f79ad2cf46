"""What a model answers on: vLLM where that is quicker and works, and otherwise transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from accelerate.utils import release_memory
from transformers import set_seed

from vocabx_hf.corpus.rendering.render import Question
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model, Processor
from vocabx_hf.measure.backends import Engine, Request, Workload
from vocabx_hf.measure.backends.worker import Worker
from vocabx_hf.measure.generation import BATCH_TOKENS, complete
from vocabx_hf.model.hardware import best_device
from vocabx_hf.model.head import evaluating
from vocabx_hf.model.loading import dtype_for_answering, load_for_answering
from vocabx_hf.progress import warn
from vocabx_hf.tokenizer.loading import tokenizer_of
from vocabx_hf.training.processes import n_processes

# On a CPU, vLLM made up for its start after about 400 of a grader's prompts. On a GPU it also compiles the model.
_MIN_PROMPTS_FOR_VLLM = 1_000
# vLLM's own default.
_VLLM_BATCH = 256


class Written(NamedTuple):
    text: str
    stopped: bool


Generate = Callable[..., list[Written]]
"""Takes questions, a `seed` that is None for greedy answers, and a counter's `advance`."""
StartEngine = Callable[[Sequence[Question], int], AbstractContextManager[Generate]]
"""Takes all the questions that will be asked, and the most tokens in an answer."""


@dataclass
class Engines:
    model: Model | str
    """A loaded model, or a name."""
    processor: Processor
    saved: str | None = None
    """A folder with a loaded model's weights, which vLLM can read."""
    backend: str | None = None
    """The only engine to use."""

    def run(self, answer_rest: Callable[[StartEngine], None], n_prompts: int) -> None:
        """If vLLM was our own choice and fails, `answer_rest` is called again with transformers."""
        if not n_prompts:
            return
        if self.backend == "vllm":
            answer_rest(self._vllm)
            return
        if self.backend is None and self._suits_vllm(n_prompts):
            try:
                answer_rest(self._vllm)
                return
            except VocabXError as error:
                warn(f"the model answers on transformers, which is slower. {error}")
                self.backend = "transformers"
        answer_rest(self._transformers)

    @contextmanager
    def loaded(self) -> Iterator[Model]:
        held = [load_for_answering(self.model) if isinstance(self.model, str) else self.model]
        with evaluating(held[0]):
            yield held[0]
        held.clear()
        release_memory()

    @property
    def _name(self) -> str | None:
        return self.model if isinstance(self.model, str) else self.saved

    @property
    def _device(self) -> str:
        return best_device() if isinstance(self.model, str) else self.model.device.type

    @property
    def _dtype(self) -> str:
        """That in which transformers would answer. Some models, such as Pythia, answer badly in a lower one."""
        if torch.is_autocast_enabled(self._device):
            return str(torch.get_autocast_dtype(self._device)).removeprefix("torch.")
        if isinstance(self.model, str):
            return dtype_for_answering(self.model, self._device)
        return str(self.model.dtype).removeprefix("torch.")

    def _suits_vllm(self, n_prompts: int) -> bool:
        reads_only_text = self.processor is tokenizer_of(self.processor)
        is_on_its_device = self._device == ("cuda" if torch.cuda.is_available() else "cpu")
        can_run = self._name and reads_only_text and is_on_its_device and n_processes() == 1
        return bool(can_run and n_prompts >= _MIN_PROMPTS_FOR_VLLM and find_spec("vllm"))

    @contextmanager
    def _vllm(self, questions: Sequence[Question], limit: int) -> Iterator[Generate]:
        if any(question.images for question in questions):
            raise VocabXError("The data holds images, which only transformers is shown. Leave out --backend vllm.")
        requests = [Request(question.prompt, question.is_chat, limit) for question in questions]
        workload = Workload(requests, _VLLM_BATCH, self._dtype, BATCH_TOKENS)
        with closing(Worker(str(self._name), Engine("vllm", prefix_caching=True), workload)) as worker:
            yield partial(_on_vllm, worker, limit)

    @contextmanager
    def _transformers(self, _: Sequence[Question], limit: int) -> Iterator[Generate]:
        with self.loaded() as model:
            yield partial(_on_transformers, model, self.processor, limit)


def _on_vllm(
    worker: Worker, limit: int, questions: Sequence[Question], seed: int | None, advance: Callable[[int], None]
) -> list[Written]:
    requests = [Request(each.prompt, each.is_chat, limit, seed=seed and seed + i) for i, each in enumerate(questions)]
    completions = worker.run(requests).completions
    advance(len(completions))
    return [Written(each.text, each.outcome in ("complete", "empty")) for each in completions]


def _on_transformers(
    model: Model,
    processor: Processor,
    limit: int,
    questions: Sequence[Question],
    seed: int | None,
    advance: Callable[[int], None],
) -> list[Written]:
    if seed is not None:
        set_seed(seed)
    answers = complete(model, processor, questions, limit, sample=seed is not None, advance=advance)
    return [Written(answer.text, answer.stopped) for answer in answers]
