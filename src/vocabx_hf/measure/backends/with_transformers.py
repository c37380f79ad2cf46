"""Time `generate`. A batch is static: it lasts as long as its longest answer."""

from __future__ import annotations

import time
from typing import Any

from vocabx_hf.corpus.examples.images import encode_with_images
from vocabx_hf.measure.backends import Batch, Completion, Engine, Request, outcome_of
from vocabx_hf.measure.backends.local import MAX_NGRAM, N_SPECULATED_TOKENS, LocalBackend
from vocabx_hf.measure.generation import generate_from_inputs, left_padded, stop_ids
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
            done, first = clock.seconds[len(ids) - 1], clock.seconds[0]
            outcome = outcome_of(text, "stop" if stopped else "length")
            completions.append(Completion(outcome, text, n_prompt_tokens, 0, len(ids), done, first))
        return Batch(time.perf_counter() - clock.start, completions)
