"""Time `generate`. A batch is static: it lasts as long as its longest answer."""

from __future__ import annotations

import time
from typing import Any

from vocabx_hf.measure.backends import Batch, Completion, Engine, Request, outcome_of
from vocabx_hf.measure.backends.local import MAX_NGRAM, N_SPECULATED_TOKENS, LocalBackend
from vocabx_hf.measure.generation import generate, stop_ids
from vocabx_hf.model.loading import load_model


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
    package = "transformers"

    def __init__(self, name: str, engine: Engine) -> None:
        super().__init__(name)
        self._model = load_model(name, self.dtype).to(self.device)
        lookup = {"prompt_lookup_num_tokens": N_SPECULATED_TOKENS, "max_matching_ngram_size": MAX_NGRAM}
        self._settings = lookup if engine.speculation else {}

    def run(self, requests: list[Request]) -> Batch:
        clock = _Clock()
        prompts = [self.ids_of(request.prompt, request.chat) for request in requests]
        limit = max(request.max_tokens for request in requests)
        settings = {"min_new_tokens": limit} if requests[0].forced else self._settings
        stops = stop_ids(self._model, self.tokenizer)
        completions = []
        for prompt, ids in zip(
            prompts, generate(self._model, prompts, stops, limit, streamer=clock, **settings), strict=True
        ):
            stopped = ids[-1] in stops
            text = self.tokenizer.decode(ids[: len(ids) - stopped])
            done, first = clock.seconds[len(ids) - 1], clock.seconds[0]
            completions.append(
                Completion(
                    outcome_of(text, "stop" if stopped else "length"), text, len(prompt), 0, len(ids), done, first
                )
            )
        return Batch(time.perf_counter() - clock.start, completions)
