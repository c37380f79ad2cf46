"""Have the teacher answer prompts. Each answer is stored as it comes, so that none is generated twice."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import release_memory
from transformers import set_seed

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.measure.backends import Engine, Request, Workload
from vocabx_hf.measure.backends.worker import Worker
from vocabx_hf.measure.generation import complete
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.progress import track, warn

_CHUNK = 256
Generate = Callable[[Sequence[Question], int | None], list["Written"]]


class Written(NamedTuple):
    text: str
    stopped: bool


class Answerer:
    """`identity` names the teacher's weights. `file` gets a line for each answer."""

    def __init__(
        self,
        name: str,
        identity: str,
        tokenizer: FastTokenizer,
        file: Path,
        max_new_tokens: int,
        seed: int,
        backend: str | None,
    ) -> None:
        self._backend = backend or ("vllm" if find_spec("vllm") else "transformers")
        self._name, self._identity, self._tokenizer, self._file = name, identity, tokenizer, file
        self._limit, self._seed, self._renderer = max_new_tokens, seed, Renderer(tokenizer)
        self._stored: dict[str, dict[str, Any]] = {}
        if file.exists():
            whole = file.read_bytes().rpartition(b"\n")[0]  # A kill may have cut the last line short.
            self._stored = {line["key"]: line for line in map(json.loads, whole.splitlines())}
            with file.open("rb+") as opened:
                opened.truncate(len(whole) + bool(whole))

    def answered(self, examples: Sequence[Example], draws: Sequence[int]) -> list[Example]:
        """Each example with the teacher's answer in place of any of its own. Draw 0 is greedy, and others sampled."""
        prompts = [self._renderer.question(example.unanswered()) for example in examples]
        keys = [self._key(example, draw) for example, draw in zip(examples, draws, strict=True)]
        missing = {key: pair for key, *pair in zip(keys, prompts, draws, strict=True) if not self._has(key)}
        if missing:
            self._generate(missing)
        written = [Written(self._stored[key]["answer"], self._stored[key]["stopped"]) for key in keys]
        n_cut = sum(not each.stopped for each in written)
        keeps_cut = n_cut > len(written) / 2
        if n_cut:
            fate = "They are trained on as far as they go" if keeps_cut else "They are left out"
            warn(
                f"{n_cut:,} of the teacher's {len(written):,} answers did not stop within --max-new-tokens "
                f"{self._limit}. {fate}."
            )
        usable = [pair for pair in zip(examples, written, strict=True) if pair[1].stopped or keeps_cut]
        found = list(filter(None, (self._with_answer(*pair) for pair in usable)))
        if n_lost := len(usable) - len(found):
            warn(
                f"{n_lost:,} of the teacher's answers are empty, or the chat template changes them. They are left out."
            )
        return found

    def _key(self, example: Example, draw: int) -> str:
        """By the example, since a rendered prompt may hold today's date."""
        return hashlib.sha256(
            repr((self._identity, example.unanswered().to_row(), draw and (draw, self._seed))).encode()
        ).hexdigest()[:24]

    def _has(self, key: str) -> bool:
        return key in self._stored and (self._stored[key]["stopped"] or self._stored[key]["limit"] >= self._limit)

    def _generate(self, missing: dict[str, Any]) -> None:
        chunks = []
        for sampled in (False, True):
            keys = sorted(
                (key for key, (_, draw) in missing.items() if bool(draw) == sampled),
                key=lambda key: len(missing[key][0][0]),
            )
            chunks += [(keys[at : at + _CHUNK], sampled) for at in range(0, len(keys), _CHUNK)]
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._engine([prompt for prompt, _ in missing.values()]) as generate:
            for keys, sampled in track(chunks, "The teacher is answering", len(chunks)):
                answers = generate([missing[key][0] for key in keys], int(keys[0][:7], 16) if sampled else None)
                lines = [
                    {"key": key, "answer": answer.text, "stopped": answer.stopped, "limit": self._limit}
                    for key, answer in zip(keys, answers, strict=True)
                ]
                with self._file.open("a", encoding="utf-8") as file:
                    file.write("".join(json.dumps(line) + "\n" for line in lines))
                self._stored.update(zip(keys, lines, strict=True))
        release_memory()

    @contextmanager
    def _engine(self, prompts: Sequence[Question]) -> Iterator[Generate]:
        """Yields a function of the prompts and a seed, which is None for greedy answers."""
        if self._backend == "vllm":
            workload = Workload([Request(*prompt[:2], self._limit) for prompt in prompts], _CHUNK)
            with closing(Worker(self._name, Engine("vllm", prefix_caching=True), workload)) as worker:

                def on_vllm(asked: Sequence[Question], seed: int | None) -> list[Written]:
                    requests = [Request(*each[:2], self._limit, seed=seed and seed + i) for i, each in enumerate(asked)]
                    return [
                        Written(each.text, each.outcome in ("complete", "empty"))
                        for each in worker.run(requests).completions
                    ]

                yield on_vllm
            return
        held = [load_for_answering(self._name)]

        def on_transformers(asked: Sequence[Question], seed: int | None) -> list[Written]:
            set_seed(seed or 0)
            answers = complete(held[0], self._tokenizer, asked, self._limit, sample=seed is not None)
            return [Written(answer.text, answer.stopped) for answer in answers]

        yield on_transformers
        held.clear()

    def _with_answer(self, example: Example, written: Written) -> Example | None:
        found = replace(example.answered(written.text), is_unfinished=not written.stopped)
        try:
            rendered = self._renderer.question(found).reference
        except VocabXError:
            return None
        squeezed = "".join(written.text.split())
        return found if squeezed and squeezed in "".join(rendered.split()) else None
