"""The engines that `vocabx bench` can time, behind one interface."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    dtype: str = "auto"
    """For vLLM. By default it is the machine's fastest."""
    max_cache_tokens: int = sys.maxsize
    """For vLLM, which makes requests wait when its cache is full. One request always fits."""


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
