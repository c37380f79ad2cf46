"""Have a model answer prompts. Each answer is stored as it comes, so that none is generated twice."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import release_memory
from transformers import set_seed

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.folders import has_weights
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.hints import Model, Processor
from vocabx_hf.measure.backends import Engine, Request, Worker, Workload
from vocabx_hf.measure.generation import LengthLimit, complete, generate_answers
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.head import evaluating
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.progress import counter
from vocabx_hf.report.digests import digest_of_folder
from vocabx_hf.tokenizer.loading import repo_file, tokenizer_of
from vocabx_hf.training.processes import is_first, n_processes, run_on_main, share_out

# A kill loses at most this many answers of each process.
_CHUNK = 256


class Prompt(NamedTuple):
    turn: Example
    """Its last answer, if it has one, is left out."""
    prefill: str = ""
    draw: int = 0
    """Draw 0 is greedy, and the others are sampled."""


class Written(NamedTuple):
    text: str
    """With the prefill."""
    stopped: bool


class Answerer:
    """`model` is a loaded one or a name, and `identity` changes with its weights. All processes call it alike."""

    def __init__(
        self, model: Model | str, processor: Processor, identity: str, folder: Path, backend: str | None = None
    ) -> None:
        self._model, self._processor, self._folder = model, processor, folder
        self.tokenizer = tokenizer_of(processor)
        self.renderer = Renderer(self.tokenizer)
        self._identity = identity + str(self.tokenizer.chat_template)
        # vLLM loads weights of its own, for which a model that is loaded already leaves no room.
        can_use_vllm = isinstance(model, str) and processor is self.tokenizer and n_processes() == 1
        self._backend = backend or ("vllm" if can_use_vllm and find_spec("vllm") else "transformers")
        self._file = folder / "own_answers.jsonl"
        self._stored = run_on_main(self._read)

    def answer(self, prompts: Sequence[Prompt], limit: int, seed: int = 0) -> list[Written]:
        """Each in at most `limit` tokens after its prefill."""
        # By the example, since a rendered prompt may hold today's date.
        keys = [self._key(_asked(each.turn), each.prefill, each.draw and (each.draw, seed)) for each in prompts]
        missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if not self._has(key, limit)}
        if missing:
            self._generate(missing, limit)
        lines = map(self._stored.__getitem__, keys)
        return [
            Written(each.prefill + line["answer"], line["stopped"]) for each, line in zip(prompts, lines, strict=True)
        ]

    def answers_to_judge(self, turns: Sequence[Example], cap: LengthLimit) -> list[Answer]:
        """With their ids, which a verdict counts."""
        references = [turn.texts() for turn in turns]
        file = self._folder / f"judged-{self._key(list(map(_asked, turns)), references, cap.n_tokens)}.json"

        def read_or_generate() -> list[Answer]:
            if not file.exists():
                with self._loaded() as model:
                    answers = generate_answers(model, self._processor, turns, cap)
                atomic_write(file, json.dumps(list(map(asdict, answers))))
            return [Answer(**stored) for stored in json.loads(file.read_text())]

        return run_on_main(read_or_generate)

    def _key(self, *parts: Any) -> str:
        return hashlib.sha256(repr((self._identity, *parts)).encode()).hexdigest()[:24]

    def _has(self, key: str, limit: int) -> bool:
        return key in self._stored and (self._stored[key]["stopped"] or self._stored[key]["limit"] >= limit)

    def _read(self) -> dict[str, dict[str, Any]]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab+") as file:
            file.seek(0)
            whole = file.read().rpartition(b"\n")[0]  # A kill may have cut the last line short.
            file.truncate(len(whole) + bool(whole))
        return {line["key"]: line for line in map(json.loads, whole.splitlines())}

    def _generate(self, missing: dict[str, Prompt], limit: int) -> None:
        questions = {key: self._question(prompt) for key, prompt in missing.items()}
        by_length = sorted(missing, key=lambda key: len(questions[key].prompt))
        size, chunks = _CHUNK * n_processes(), []
        for is_sampled in (False, True):
            keys = [key for key in by_length if bool(missing[key].draw) == is_sampled]
            chunks += [(keys[at : at + size], is_sampled) for at in range(0, len(keys), size)]

        # Each process counts its own share.
        progress = counter("The model is answering its prompts", math.ceil(len(missing) / n_processes()))
        with self._engine(list(questions.values()), limit) as generate, progress as advance:
            for keys, is_sampled in chunks:
                seed = int(keys[0][:7], 16) if is_sampled else None
                written = share_out(partial(generate, seed=seed, advance=advance), [questions[key] for key in keys])
                self._store(keys, written, limit)

    def _question(self, prompt: Prompt) -> Question:
        question = self.renderer.question(prompt.turn)
        return question._replace(prompt=question.prompt + prompt.prefill)

    def _store(self, keys: Sequence[str], written: Sequence[Written], limit: int) -> None:
        lines = [
            {"key": key, "answer": answer.text, "stopped": answer.stopped, "limit": limit}
            for key, answer in zip(keys, written, strict=True)
        ]
        self._stored.update(zip(keys, lines, strict=True))
        if is_first():
            with self._file.open("a", encoding="utf-8") as file:
                file.write("".join(json.dumps(line) + "\n" for line in lines))

    @contextmanager
    def _loaded(self) -> Iterator[Model]:
        held = [load_for_answering(self._model) if isinstance(self._model, str) else self._model]
        with evaluating(held[0]):
            yield held[0]
        held.clear()
        release_memory()

    @contextmanager
    def _engine(self, questions: Sequence[Question], limit: int) -> Iterator[Callable[..., list[Written]]]:
        """Yields a function of the questions, a `seed` that is None for greedy answers, and a counter's `advance`."""
        if self._backend == "vllm":
            workload = Workload([Request(*question[:2], limit) for question in questions], _CHUNK)
            with closing(Worker(self._model, Engine("vllm", prefix_caching=True), workload)) as worker:
                yield partial(_on_vllm, worker, limit)
        else:
            with self._loaded() as model:
                yield partial(_on_transformers, model, self._processor, limit)


def identity_of(model: str) -> str:
    """It changes with the weights: a folder's digest, or a Hub repo's commit."""
    if Path(model).is_dir() and has_weights(Path(model)):
        return digest_of_folder(Path(model))
    if Path(model).is_dir():
        return str([(path.name, path.stat().st_mtime_ns) for path in sorted(Path(model).iterdir())])
    config = repo_file(model, "config.json")
    return config.parent.name if config else model


def _on_vllm(
    worker: Worker, limit: int, questions: Sequence[Question], seed: int | None, advance: Callable[[int], None]
) -> list[Written]:
    requests = [Request(*each[:2], limit, seed=seed and seed + i) for i, each in enumerate(questions)]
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


def _asked(turn: Example) -> Any:
    return turn.unanswered().to_row(), [image.digest for image in turn.images]
