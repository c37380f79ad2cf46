"""The engines that `vocabx bench` can time, behind one interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import get_context
from typing import TYPE_CHECKING, Any

from vocabx_hf.errors import MissingExtraError, VocabXError, first_line, needs_train_extra

if TYPE_CHECKING:
    from vocabx_hf.corpus.examples.images import LazyImage


@dataclass(frozen=True)
class Request:
    prompt: str
    """Through the chat template already, if it is a chat."""
    chat: bool
    max_tokens: int
    messages: list[dict[str, Any]] | None = None
    """The same prompt, where a server's chat endpoint would render it alike."""
    forced: bool = False
    """Whether to write `max_tokens`, past any stop."""
    without_bos: str | None = None
    """The chat's prompt less its first token, where that is one that the tokenizer adds by itself."""
    seed: int | None = None
    """If given, vLLM samples the answer. Otherwise it is greedy."""
    images: Sequence[LazyImage] = ()


@dataclass(frozen=True)
class Workload:
    """All that an engine will be asked, apart from probes."""

    requests: list[Request]
    batch_size: int


@dataclass(frozen=True)
class Completion:
    outcome: str
    """complete, truncated, empty or failed."""
    text: str = ""
    n_prompt_tokens: int = 0
    n_cached_tokens: int | None = None
    """None if the engine does not say."""
    n_generated_tokens: int = 0
    seconds: float = 0
    first_token_seconds: float = 0


@dataclass(frozen=True)
class Batch:
    seconds: float
    completions: list[Completion]


@dataclass(frozen=True)
class Engine:
    """How the two models are run."""

    backend: str = "transformers"
    speculation: bool = False
    prefix_caching: bool | None = None
    """None where it is not ours to set."""
    label: str = ""


class Backend:
    def run(self, requests: list[Request]) -> Batch:
        """Answer the requests at once, greedily."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """`device`, `dtype`, `version` and `peak_memory_gb`, as far as they are known."""
        return {}

    def head_row_seconds(self, batch_size: int) -> float | None:
        """What one row of the LM head adds to one generated token; None if it cannot be timed."""
        return None

    def close(self) -> None:
        pass


def outcome_of(text: str, finish_reason: str) -> str:
    """Any end but a known stop, such as vLLM's `abort`, `error` and `repetition`, leaves the answer unfinished."""
    if finish_reason == "length":
        return "truncated"
    if finish_reason not in ("stop", "eos", "eos_token", "stop_sequence", "tool_calls", "function_call"):
        return "failed"
    return "complete" if text.strip() else "empty"


# In a worker's process, its engine.
_loaded: list[Backend] = []


def _load(name: str, engine: Engine, workload: Workload) -> None:
    os.dup2(2, 1)  # Engines log to standard output, which is the report's.
    with needs_train_extra("`vocabx bench`"):
        from vocabx_hf.measure.backends.local import TransformersBackend
        from vocabx_hf.measure.backends.with_vllm import VllmBackend
    on_vllm = engine.backend == "vllm"
    _loaded.append(VllmBackend(name, engine, workload) if on_vllm else TransformersBackend(name, engine))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_loaded[0], method)(*arguments)


class Worker(Backend):
    """Keeps a local engine in a process of its own, so that each model's memory is measured apart."""

    def __init__(self, name: str, engine: Engine, workload: Workload) -> None:
        if engine.backend == "vllm" and not find_spec("vllm"):
            raise MissingExtraError("vLLM is not installed. Install the `vllm` extra: pip install 'vocabx-hf[vllm]'")
        self._label = f"{engine.backend} failed on {name}"
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._ask(_load, name, engine, workload)

    def run(self, requests: list[Request]) -> Batch:
        return self._ask(_call, "run", requests)

    def describe(self) -> dict[str, Any]:
        return self._ask(_call, "describe")

    def head_row_seconds(self, batch_size: int) -> float | None:
        return self._ask(_call, "head_row_seconds", batch_size)

    def close(self) -> None:
        self._pool.shutdown()

    def _ask(self, function: Any, *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except VocabXError:
            raise
        except Exception as error:  # Whatever the engine raised, or its process dying.
            raise VocabXError(f"{self._label}: {first_line(error)}. If memory ran out, lower --batch-size.") from error
