"""`evaluate`: is the adapted model as good as its control?"""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils import release_memory

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, work_folder
from vocabx_hf.folders.guards import claimed
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.measure.generation import Cap, generate_answers
from vocabx_hf.measure.held_out import HeldOut
from vocabx_hf.measure.metrics import Metric, fitting_metrics
from vocabx_hf.measure.own_metric import load_metric
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.measure.verdict import judge
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.rendering import update_report
from vocabx_hf.publish.repair import current_report
from vocabx_hf.report import PASSING, sections
from vocabx_hf.tokenizer.loading import load_processor, load_tokenizer

Name = str | os.PathLike[str]
_N_QUOTED, _QUOTED_CHARACTERS = 10, 600


@dataclass(frozen=True)
class Judging:
    """How two models' answers are compared."""

    metrics: Sequence[Metric] = ()
    """By default, those that fit the answers."""
    margin: float = DEFAULT_MARGIN
    quote_examples: bool = False

    @classmethod
    def of(cls, metric: str | Callable[..., Any] | None, margin: Any, quote_examples: bool) -> Judging:
        if isinstance(margin, bool) or not isinstance(margin, Real) or not 0 <= float(margin) < math.inf:
            raise VocabXError(f"The margin {margin!r} is not usable. Give it in points, from 0 up.")
        return cls([load_metric(metric)] if metric else (), float(margin), quote_examples)


def evaluate(
    control: Name,
    adapted: Name,
    data: Name | Iterable[Any],
    *,
    metric: str | Callable[..., Any] | None = None,
    margin: float = DEFAULT_MARGIN,
    max_new_tokens: int | None = None,
    quote_examples: bool = False,
    answers_file: Name | None = None,
) -> sections.Evaluation:
    """Have both models answer the same held-out prompts, and say whether the adapted one is as good.

    The result is a dict, whose `"verdict"` is `"better"`, `"same"`, `"worse"` or `"unclear"`. It also goes into the
    adapted folder's report, page and card.

    Args:
        control: A plain fine-tune, as a folder or a Hub id.
        adapted: The model with the new vocabulary.
        data: Examples with answers that neither model trained on, or the name of a file or a data set of them.
        metric: A function of (prediction, reference), "package.module:function", or the name or folder of a
            Hugging Face `evaluate` module. By default the metrics are chosen to fit the answers.
        margin: The loss that is acceptable, in points.
        max_new_tokens: The longest answer, in the control's tokens. By default twice the longest reference.
        quote_examples: Whether the report shows examples on which the two disagree. Reports get published.
        answers_file: Where every answer is saved. By default in a folder beside the adapted one.
    """
    judging = Judging.of(metric, margin, quote_examples)
    control, adapted = os.fspath(control), os.fspath(adapted)
    if Path(control).exists() and Path(adapted).exists() and Path(control).samefile(adapted):
        raise VocabXError("The control and the adapted model are one folder. Train a control with method='none'.")
    beside = Path(adapted) if Path(adapted).is_dir() else Path(Path(adapted).name)
    answers_path = Path(answers_file or work_folder(beside) / ANSWERS_FILE)
    _check_answers_file(answers_path, (control, adapted))

    base = load_tokenizer(control)
    examples = Source(os.fspath(data), split="test") if isinstance(data, (str, os.PathLike)) else data
    seen = SeenPrompts.load(control) | SeenPrompts.load(adapted)
    held_out = HeldOut.of(examples, seen, Renderer(load_tokenizer(adapted)))
    cap = Cap.of(base, held_out.turns, max_new_tokens)
    with claimed(Path(adapted)):
        theirs, ours = (answers_of(name, held_out.turns, cap) for name in (control, adapted))
        return compare(adapted, held_out, theirs, ours, judging, answers_path)


def _check_answers_file(path: Path, models: Sequence[str]) -> None:
    if any(Path(name).is_dir() and path.resolve().is_relative_to(Path(name).resolve()) for name in models):
        raise VocabXError(f"{path} is in a model's folder, and would be published with it. Save the answers elsewhere.")
    if path.exists():
        with path.open("rb") as file:
            first_line = file.readline()
        if first_line and not all(key in first_line for key in (b'"control": ', b'"adapted": ', b'"scores": ')):
            raise VocabXError(f"{path} holds other data than earlier answers, which would be lost. Name another file.")


def answers_of(name: str, turns: Sequence[Example], cap: Cap) -> list[Answer]:
    """The model is let go afterwards, so that two are never in memory at once."""
    has_images = any(turn.pictures for turn in turns)
    with stage(f"Answering with {Path(name).name}"):
        processor = load_processor(name) if has_images else load_tokenizer(name)
        answers = generate_answers(load_for_answering(name), processor, turns, cap)
    release_memory()
    return answers


def compare(
    adapted: str,
    held_out: HeldOut,
    theirs: Sequence[Answer],
    ours: Sequence[Answer],
    judging: Judging,
    answers_path: Path,
) -> sections.Evaluation:
    """Score the control's answers and the adapted model's, save them, and put the verdict in the folder's report."""
    report, renderer = current_report(adapted), Renderer(load_tokenizer(adapted))
    prompts = [_request(renderer, turn) for turn in held_out.turns]
    lines: list[dict[str, Any]] = [
        {"prompt": prompt, "reference": b.reference, "control": a.text, "adapted": b.text, "scores": {}}
        for prompt, a, b in zip(prompts, theirs, ours, strict=True)
    ]
    _save(answers_path, lines)  # A user's metric may yet fail.

    metrics = judging.metrics or fitting_metrics(prompts, theirs, report.decision_keys if report else ())
    for line, *pair in zip(lines, theirs, ours, strict=True):
        for metric in metrics:
            scores = [metric(line["prompt"], answer) for answer in pair]
            if None not in scores:
                line["scores"][metric.name] = scores
    _save(answers_path, lines)

    by_metric = {metric.name: _by_example(lines, held_out.chat_numbers, metric.name) for metric in metrics}
    scales = {metric.name: metric.scale for metric in metrics if metric.scale}
    verdict, reason, comparisons = judge(by_metric, judging.margin, scales, held_out.n_examples)
    if verdict in PASSING and not held_out.is_unseen:
        verdict, reason = "unclear", "The control was trained on these prompts. Give --eval-data that it never saw."
    # An answer that runs away says nothing of what a vocabulary saves.
    finished = [(a, b) for a, b in zip(theirs, ours, strict=True) if a.stopped and b.stopped]
    result: sections.Evaluation = {
        "verdict": verdict,
        "reason": reason,
        "basis": "measured",
        "data": f"{held_out.n_examples:,} {held_out.description}",
        "answers": len(lines),
        "margin": judging.margin,
        "metrics": comparisons,
        "generated_tokens": {
            "before": sum(len(a.ids) for a, _ in finished),
            "after": sum(len(b.ids) for _, b in finished),
        },
        "unfinished": {"before": sum(not a.stopped for a in theirs), "after": sum(not b.stopped for b in ours)},
        "disagreements": _disagreements(lines) if judging.quote_examples else [],
    }
    if report and _outweighs(result, report.evaluation):
        update_report(replace(report, evaluation=result), Path(adapted))
    elif report:
        warn("the folder keeps its verdict of `worse`. To lift it, pass on as many examples, with no wider a margin.")
    return result


def _by_example(lines: Sequence[dict[str, Any]], chat_numbers: Sequence[int], name: str) -> list[tuple[float, float]]:
    """Each example's mean scores, over those of its turns that the metric judges."""
    by_chat = defaultdict(list)
    for number, line in zip(chat_numbers, lines, strict=True):
        if name in line["scores"]:
            by_chat[number].append(line["scores"][name])
    return [(fmean(a for a, _ in pairs), fmean(b for _, b in pairs)) for pairs in by_chat.values()]


def _outweighs(new: sections.Evaluation, stored: sections.Evaluation | None) -> bool:
    """Weak evidence never lifts a `worse`."""
    if not stored or stored["verdict"] != "worse" or new["verdict"] == "worse":
        return True
    n_new, n_stored = (max(metric["examples"] for metric in each["metrics"]) for each in (new, stored))
    return new["verdict"] in PASSING and n_new >= n_stored and new["margin"] <= stored["margin"]


def _request(renderer: Renderer, example: Example) -> str:
    """What the model was asked, without the system prompt."""
    document = renderer.render(example)
    last = document.answers()[-1][0]
    return "".join(document.text[a:b] for role, a, b in document.spans() if role != "system" and a < last)


def _save(path: Path, lines: Sequence[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic_write(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def _disagreements(lines: Sequence[dict[str, Any]]) -> list[sections.Disagreement]:
    """Those where the scores differ most, either way."""

    def gap(line: dict[str, Any]) -> float:
        return sum(abs(ours - theirs) for theirs, ours in line["scores"].values())

    n = _QUOTED_CHARACTERS
    return [
        {
            "prompt": line["prompt"][-n:],
            "reference": line["reference"][-n:],
            "control": line["control"][-n:],
            "adapted": line["adapted"][-n:],
        }
        for line in sorted(filter(gap, lines), key=gap, reverse=True)[:_N_QUOTED]
    ]
