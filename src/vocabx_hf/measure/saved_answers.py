"""Two models' answers to the same prompts, as a JSONL file that people can read and that can be judged again."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.measure.scoring import Answer

Scores = Mapping[str, Sequence[Sequence[float | None]]]
"""By metric, the control's and the adapted model's score on each answer."""

# The fields that hold for the whole file. They are on its first line.
_OF_THE_RUN = ("data", "is_unseen", "against", "weights")


@dataclass(frozen=True)
class AnswerPairs:
    prompts: Sequence[str]
    control: Sequence[Answer]
    adapted: Sequence[Answer]
    chat_numbers: Sequence[int]
    data: str
    is_unseen: bool
    against: Literal["control", "baseline"]
    """A baseline is another adapted model."""
    weights: str | None
    """What names the adapted model's weights. None if it has no report."""

    @property
    def data_digest(self) -> str:
        """It names the test set, in whatever order."""
        examples = sorted(zip(self.prompts, (answer.reference for answer in self.control), strict=True))
        return hashlib.sha256(json.dumps(examples).encode()).hexdigest()[:16]

    def save(self, path: Path, scores: Scores) -> None:
        lines = [
            {
                "prompt": self.prompts[i],
                "reference": adapted.reference,
                "control": control.text,
                "adapted": adapted.text,
                "scores": {name: pairs[i] for name, pairs in scores.items() if None not in pairs[i]},
                "example": self.chat_numbers[i],
                "stopped": [control.stopped, adapted.stopped],
                "ids": [control.ids, adapted.ids],
            }
            for i, (control, adapted) in enumerate(zip(self.control, self.adapted, strict=True))
        ]
        lines[0]["run"] = {name: getattr(self, name) for name in _OF_THE_RUN}
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))

    @classmethod
    def load(cls, path: Path) -> AnswerPairs:
        try:
            lines = [json.loads(line) for line in path.read_bytes().splitlines()]
            control, adapted = (
                [Answer(line["reference"], line[name], line["ids"][i], line["stopped"][i]) for line in lines]
                for i, name in enumerate(("control", "adapted"))
            )
            prompts = [line["prompt"] for line in lines]
            return cls(prompts, control, adapted, [line["example"] for line in lines], **lines[0]["run"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise VocabXError(
                f"{path} holds no answers that this release saved ({type(error).__name__}: {first_line(error)}). "
                "Name their file with --answers, or run `vocabx evaluate` with --control and --data."
            ) from error


def check_answers_file(path: Path, models: Sequence[str]) -> None:
    if any(Path(name).is_dir() and path.resolve().is_relative_to(Path(name).resolve()) for name in models):
        raise VocabXError(f"{path} is in a model's folder, and would be published with it. Save the answers elsewhere.")
    if path.exists():
        with path.open("rb") as file:
            opening = file.readline()
        if opening and not all(key in opening for key in (b'"control": ', b'"adapted": ', b'"scores": ')):
            raise VocabXError(f"{path} holds other data than earlier answers, which would be lost. Name another file.")
