"""`evaluate`: is the adapted model as good as its control?"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from accelerate.utils import release_memory

from vocabx_hf.corpus.examples.shapes import has_answer, question_of, standardise
from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import set_aside
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, atomic_write
from vocabx_hf.measure.generation import generate_answers
from vocabx_hf.measure.metrics import Metric, fitting_metrics
from vocabx_hf.measure.own_metric import load_metric
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.measure.verdict import judge
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.progress import stage
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.repair import current_report
from vocabx_hf.report import sections
from vocabx_hf.tokenizer.loading import load_tokenizer

Name = str | os.PathLike[str]

_N_QUOTED, _QUOTED_CHARACTERS = 10, 600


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
        max_new_tokens: The most tokens in an answer. By default twice the longest reference's.
        quote_examples: Whether the report shows examples on which the two disagree. Reports get published.
        answers_file: Where every answer is saved. By default vocabx_answers.jsonl, in the adapted folder.
    """
    check_margin(margin)
    own = load_metric(metric) if metric else None
    examples = answered(Source(os.fspath(data), split="test") if isinstance(data, (str, os.PathLike)) else data)
    names = [os.fspath(control), os.fspath(adapted)]
    if Path(names[0]).exists() and Path(names[1]).exists() and Path(names[0]).samefile(names[1]):
        raise VocabXError("The control and the adapted model are one folder. Train a control with method='none'.")
    for name in names:
        load_tokenizer(name)
    theirs, ours = (answers_of(name, examples, max_new_tokens) for name in names)
    return compare(names[1], examples, theirs, ours, own, margin, quote_examples, answers_file)


def check_margin(margin: Any) -> None:
    if isinstance(margin, bool) or not isinstance(margin, Real) or not 0 <= float(margin) < math.inf:
        raise VocabXError(f"The margin {margin!r} is not usable. Give it in points, from 0 up.")


def answered(examples: Iterable[Any]) -> list[Any]:
    """The distinct examples that have a prompt and an answer. A repeat would count as fresh evidence."""
    distinct = {str(each): each for each in map(standardise, examples) if has_answer(each) and "text" not in each}
    if not distinct:
        raise VocabXError(
            "The data has no prompt with an answer to compare with. Give chats, or prompts and completions."
        )
    return list(distinct.values())


def split_for_verdict(examples: Sequence[Any], given: Sequence[Any] | None, seed: int) -> tuple[list[Any], list[Any]]:
    """(training examples, held-out ones with answers). Without any `given`, a tenth is kept from training."""
    if given is None:
        answered(examples)
        examples, given = set_aside(examples, lambda each: each if "text" in each else question_of(each), seed)
    trained_on = set(map(str, examples))
    if not (unseen := [example for example in given if str(example) not in trained_on]):
        raise VocabXError("Every evaluation example is a training example too. Give others, or no --eval-data.")
    return list(examples), answered(unseen)


def answers_of(name: str, examples: Sequence[Any], max_new_tokens: int | None = None) -> list[Answer]:
    """The model is let go afterwards, so that two are never in memory at once."""
    with stage(f"Answering with {Path(name).name}"):
        answers = generate_answers(load_for_answering(name), load_tokenizer(name), examples, max_new_tokens)
    release_memory()
    return answers


def compare(
    adapted: str,
    examples: Sequence[Any],
    theirs: Sequence[Answer],
    ours: Sequence[Answer],
    metrics: dict[str, Metric] | None = None,
    margin: float = DEFAULT_MARGIN,
    quote_examples: bool = False,
    answers_file: Name | None = None,
    data: str = "held-out examples",
) -> sections.Evaluation:
    """Score the control's answers and the adapted model's, save them, and put the verdict in the folder's report."""
    folder, report = Path(adapted), current_report(adapted)
    renderer = Renderer(load_tokenizer(adapted))
    prompts = [_request(renderer, example) for example in examples]
    lines: list[dict[str, Any]] = [
        {"prompt": prompt, "reference": b.reference, "control": a.text, "adapted": b.text, "scores": {}}
        for prompt, a, b in zip(prompts, theirs, ours, strict=True)
    ]
    path = Path(answers_file or (folder if folder.is_dir() else Path()) / ANSWERS_FILE)
    _save(path, lines)  # A user's metric may yet fail.

    metrics = metrics or fitting_metrics(prompts, theirs, report.decision_keys if report else ())
    for line, *pair in zip(lines, theirs, ours, strict=True):
        for name, metric in metrics.items():
            scores = [metric(line["prompt"], answer) for answer in pair]
            if None not in scores:
                line["scores"][name] = [float(score or 0) for score in scores]
    _save(path, lines)
    by_metric = {name: [line["scores"][name] for line in lines if name in line["scores"]] for name in metrics}
    verdict, reason, comparisons = judge(by_metric, margin)
    result: sections.Evaluation = {
        "verdict": verdict,
        "reason": reason,
        "basis": "measured",
        "data": f"{len(lines):,} {data}",
        "margin": margin,
        "metrics": comparisons,
        "generated_tokens": {"before": sum(len(a.ids) for a in theirs), "after": sum(len(a.ids) for a in ours)},
        "unfinished": {"before": sum(not a.stopped for a in theirs), "after": sum(not a.stopped for a in ours)},
        "disagreements": _disagreements(lines) if quote_examples else [],
    }
    if report:
        report.evaluation = result
        write_report(report, folder)
    return result


def _request(renderer: Renderer, example: Any) -> str:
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
