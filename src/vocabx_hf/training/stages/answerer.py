"""Have a model answer prompts. Each answer is stored as it comes, so that none is generated twice."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.folders import has_weights
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.measure.generation import LengthLimit, generate_answers
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.progress import counter
from vocabx_hf.report.digests import digest_of_folder
from vocabx_hf.tokenizer.loading import repo_file, tokenizer_of
from vocabx_hf.training.processes import is_first, n_processes, run_on_main, share_out
from vocabx_hf.training.stages.engines import Engines, StartEngine, Written

# A kill loses at most this many answers of each process.
_CHUNK = 256


class Prompt(NamedTuple):
    turn: Example
    """Its last answer, if it has one, is left out."""
    prefill: str = ""
    draw: int = 0
    """Draw 0 is greedy, and the others are sampled."""


class Answerer:
    """`identity` changes with the model's weights. All processes call it alike."""

    def __init__(self, engines: Engines, identity: str, folder: Path) -> None:
        self._engines, self._folder = engines, folder
        self.tokenizer = tokenizer_of(engines.processor)
        self.renderer = Renderer(self.tokenizer)
        self._identity = identity + str(self.tokenizer.chat_template)
        self._file = folder / "own_answers.jsonl"
        self._stored = run_on_main(self._read)

    def answer(self, prompts: Sequence[Prompt], limit: int, seed: int = 0) -> list[Written]:
        """Each with its prefill, and in at most `limit` tokens after that."""
        # By the example, since a rendered prompt may hold today's date.
        keys = [self._key(_asked(each.turn), each.prefill, each.draw and (each.draw, seed)) for each in prompts]
        by_key = dict(zip(keys, prompts, strict=True))
        self._engines.run(partial(self._generate_missing, by_key, limit), len(self._missing(by_key, limit)))
        lines = map(self._stored.__getitem__, keys)
        return [
            Written(each.prefill + line["answer"], line["stopped"]) for each, line in zip(prompts, lines, strict=True)
        ]

    def answers_to_judge(self, turns: Sequence[Example], cap: LengthLimit) -> list[Answer]:
        """With their ids, which a verdict counts."""
        order = sorted(range(len(turns)), key=lambda at: len(str(_asked(turns[at]))))
        chunks = [[turns[at] for at in order[start : start + _CHUNK]] for start in range(0, len(order), _CHUNK)]
        files = [self._judged_file(chunk, cap) for chunk in chunks]

        def read_or_generate() -> list[Answer]:
            missing = [number for number, file in enumerate(files) if not file.exists()]
            with self._engines.loaded() if missing else nullcontext() as model:
                for number in missing:
                    description = f"Answering for the verdict, part {number + 1} of {len(chunks)}"
                    answers = generate_answers(model, self._engines.processor, chunks[number], cap, description)
                    atomic_write(files[number], json.dumps(list(map(asdict, answers))))
            stored = dict(zip(order, (each for file in files for each in json.loads(file.read_text())), strict=True))
            return [Answer(**stored[at]) for at in range(len(turns))]

        return run_on_main(read_or_generate)

    def _judged_file(self, turns: Sequence[Example], cap: LengthLimit) -> Path:
        references = [turn.texts() for turn in turns]
        return self._folder / f"judged-{self._key(list(map(_asked, turns)), references, cap.n_tokens)}.json"

    def _key(self, *parts: Any) -> str:
        return hashlib.sha256(repr((self._identity, *parts)).encode()).hexdigest()[:24]

    def _missing(self, prompts: Mapping[str, Prompt], limit: int) -> dict[str, Prompt]:
        return {key: prompt for key, prompt in prompts.items() if not self._has(key, limit)}

    def _has(self, key: str, limit: int) -> bool:
        return key in self._stored and (self._stored[key]["stopped"] or self._stored[key]["limit"] >= limit)

    def _read(self) -> dict[str, dict[str, Any]]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab+") as file:
            file.seek(0)
            whole = file.read().rpartition(b"\n")[0]  # A kill may have cut the last line short.
            file.truncate(len(whole) + bool(whole))
        return {line["key"]: line for line in map(json.loads, whole.splitlines())}

    def _generate_missing(self, prompts: Mapping[str, Prompt], limit: int, start: StartEngine) -> None:
        missing = self._missing(prompts, limit)
        questions = {key: self._question(prompt) for key, prompt in missing.items()}
        by_length = sorted(missing, key=lambda key: len(questions[key].prompt))
        size, chunks = _CHUNK * n_processes(), []
        for is_sampled in (False, True):
            keys = [key for key in by_length if bool(missing[key].draw) == is_sampled]
            chunks += [(keys[at : at + size], is_sampled) for at in range(0, len(keys), size)]

        # Each process counts its own share.
        progress = counter("The model is answering its prompts", math.ceil(len(missing) / n_processes()))
        with start(list(questions.values()), limit) as generate, progress as advance:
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


def identity_of(model: str) -> str:
    """It changes with the weights: a folder's digest, or a Hub repo's commit."""
    if Path(model).is_dir() and has_weights(Path(model)):
        return digest_of_folder(Path(model))
    if Path(model).is_dir():
        return str([(path.name, path.stat().st_mtime_ns) for path in sorted(Path(model).iterdir())])
    config = repo_file(model, "config.json")
    return config.parent.name if config else model


def _asked(turn: Example) -> Any:
    return turn.unanswered().to_row(), [image.digest for image in turn.images]
