"""`evaluate`: is the adapted model as good as its control?"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from accelerate.utils import release_memory

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, work_folder
from vocabx_hf.folders.writing import lock_output
from vocabx_hf.measure.explanation import explain, next_step
from vocabx_hf.measure.generation import LengthLimit, generate_answers
from vocabx_hf.measure.held_out import HeldOut
from vocabx_hf.measure.metrics import Metric, fitting_metrics, variety_scores
from vocabx_hf.measure.own_metric import load_metric
from vocabx_hf.measure.saved_answers import AnswerPairs, Scores, check_answers_file
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.measure.verdict import Scale, judge, on_seen_prompts
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.rendering import update_report
from vocabx_hf.publish.repair import current_report
from vocabx_hf.report import PASSING, Report, saving, sections
from vocabx_hf.report.digests import stored_digest
from vocabx_hf.tokenizer.loading import load_processor, load_tokenizer
from vocabx_hf.tokenizer.manifest import is_adapted

Name = str | os.PathLike[str]
# As many as a reader of the page will look at.
_N_QUOTED = 10
# A longer text does not fit a table's cell.
_QUOTED_CHARACTERS = 600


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
    replace: bool = False,
) -> sections.Evaluation:
    """Have both models answer the same held-out prompts, and say whether the adapted one is as good.

    The result is a dict, whose `"verdict"` is `"better"`, `"same"`, `"worse"` or `"unclear"`. It also goes into the
    adapted folder's report, page and card, unless they hold a verdict on other data, or `control` is adapted too.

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
        replace: Whether this verdict replaces one that the folder holds on other data.
    """
    judging = Judging.of(metric, margin, quote_examples)
    control, adapted = os.fspath(control), os.fspath(adapted)
    if Path(control).exists() and Path(adapted).exists() and Path(control).samefile(adapted):
        raise VocabXError("The control and the adapted model are one folder. Train a control with method='none'.")
    answers_path = Path(answers_file or _answers_path(adapted))
    check_answers_file(answers_path, (control, adapted))

    base = load_tokenizer(control)
    examples = Source(os.fspath(data), split="test") if isinstance(data, (str, os.PathLike)) else data
    seen = SeenPrompts.load(control) | SeenPrompts.load(adapted)
    held_out = HeldOut.of(examples, seen, Renderer(load_tokenizer(adapted)))
    limit = LengthLimit.of(base, held_out.turns, max_new_tokens)
    with lock_output(Path(adapted)):
        report = current_report(adapted)
        answers = [answers_of(name, held_out.turns, limit) for name in (control, adapted)]
        pairs = _paired(adapted, report, held_out, answers, "baseline" if is_adapted(base) else "control")
        if not answers_file and _why_apart(pairs, report, replace):
            answers_path = answers_path.with_stem(f"{answers_path.stem}-{Path(control).name}-{pairs.data_digest[:8]}")
            warn(f"the answers are saved in {answers_path}.")
        return _judge_and_store(Path(adapted), report, pairs, judging, answers_path, replace)


def rejudge(
    adapted: Name,
    *,
    metric: str | Callable[..., Any] | None = None,
    margin: float = DEFAULT_MARGIN,
    quote_examples: bool = False,
    answers_file: Name | None = None,
    replace: bool = False,
) -> sections.Evaluation:
    """Judge the answers that an earlier verdict saved, under another margin or metric. No model is loaded.

    The arguments and the result are those of `evaluate`.
    """
    judging = Judging.of(metric, margin, quote_examples)
    answers_path = Path(answers_file or _answers_path(os.fspath(adapted)))
    pairs = AnswerPairs.load(answers_path)
    with lock_output(Path(adapted)):
        report = current_report(os.fspath(adapted))
        if report and pairs.weights != _weights_of(report):
            raise VocabXError(
                f"The answers in {answers_path} are from other weights than {adapted} holds. Run `vocabx evaluate` "
                "with --control and --data."
            )
        return _judge_and_store(Path(adapted), report, pairs, judging, answers_path, replace)


def _answers_path(adapted: str) -> Path:
    """For a model on the Hub, it is under the working directory."""
    return work_folder(Path(adapted) if Path(adapted).is_dir() else Path(Path(adapted).name)) / ANSWERS_FILE


def answers_of(name: str, turns: Sequence[Example], limit: LengthLimit) -> list[Answer]:
    """The model is let go afterwards, so that two are never in memory at once."""
    has_images = any(turn.images for turn in turns)
    description = f"Answering with {Path(name).name}"
    with stage(description):
        processor = load_processor(name) if has_images else load_tokenizer(name)
        answers = generate_answers(load_for_answering(name), processor, turns, limit, description)
    release_memory()
    return answers


def compare(
    adapted: str,
    held_out: HeldOut,
    control_answers: Sequence[Answer],
    adapted_answers: Sequence[Answer],
    judging: Judging,
    answers_path: Path,
) -> sections.Evaluation:
    """Score the control's answers and the adapted model's, save them, and put the verdict in the folder's report."""
    report = current_report(adapted)
    pairs = _paired(adapted, report, held_out, [control_answers, adapted_answers], "control")
    return _judge_and_store(Path(adapted), report, pairs, judging, answers_path, replace=True)


def _paired(
    adapted: str,
    report: Report | None,
    held_out: HeldOut,
    answers: Sequence[Sequence[Answer]],
    against: Literal["control", "baseline"],
) -> AnswerPairs:
    renderer = Renderer(load_tokenizer(adapted))
    return AnswerPairs(
        prompts=[_request(renderer, turn) for turn in held_out.turns],
        control=answers[0],
        adapted=answers[1],
        chat_numbers=held_out.chat_numbers,
        data=f"{held_out.n_examples:,} {held_out.description}",
        is_unseen=held_out.is_unseen,
        against=against,
        weights=_weights_of(report) if report else None,
    )


def _weights_of(report: Report) -> str:
    """An adapter's report has no digest, but any further training adds to its time."""
    return stored_digest(report) or f"{report.fingerprint}-{report.cost.get('training_seconds')}"


def _judge_and_store(
    folder: Path, report: Report | None, pairs: AnswerPairs, judging: Judging, answers_path: Path, replace: bool
) -> sections.Evaluation:
    if judging.metrics:
        pairs.save(answers_path, {})  # A user's metric may yet fail.
    metrics = judging.metrics or fitting_metrics(pairs.prompts, pairs.control, report.decision_keys if report else ())
    scores: dict[str, list[list[float | None]]] = {metric.name: [] for metric in metrics}
    for prompt, *answers in zip(pairs.prompts, pairs.control, pairs.adapted, strict=True):
        for metric in metrics:
            scores[metric.name].append([metric(prompt, answer) for answer in answers])
    if not judging.metrics:
        scores["variety"] = variety_scores(pairs.control, pairs.adapted)
    pairs.save(answers_path, scores)

    scales = {metric.name: metric.scale for metric in metrics if metric.scale}
    result = _evaluation(pairs, scores, scales, judging, report)
    if not report:
        return result
    if reason := _why_apart(pairs, report, replace):
        warn(f"the folder's report is left as it was: {reason}")
    elif _outweighs(result, report.evaluation):
        report.evaluation = result
        update_report(report, folder)
    else:
        warn("the folder keeps its verdict of `worse`. To lift it, pass on as many examples, with no wider a margin.")
    return result


def _evaluation(
    pairs: AnswerPairs, scores: Scores, scales: Mapping[str, Scale], judging: Judging, report: Report | None
) -> sections.Evaluation:
    by_metric = {name: _by_example(each, pairs.chat_numbers) for name, each in scores.items()}
    verdict, reason, comparisons = judge(by_metric, judging.margin, scales, len(set(pairs.chat_numbers)))
    if not pairs.is_unseen:
        verdict, reason = on_seen_prompts(verdict, reason, comparisons)
    by_key, by_label, confusions = explain(pairs.control, pairs.adapted, report)
    result: sections.Evaluation = {
        "verdict": verdict,
        "reason": reason,
        "basis": "measured",
        "data": pairs.data,
        "data_digest": pairs.data_digest,
        "against": pairs.against,
        "answers": len(pairs.prompts),
        "margin": judging.margin,
        "metrics": comparisons,
        "generated_tokens": _generated_tokens(pairs),
        "unfinished": {
            "before": sum(not answer.stopped for answer in pairs.control),
            "after": sum(not answer.stopped for answer in pairs.adapted),
        },
        "by_key": by_key,
        "by_label": by_label,
        "confusions": confusions,
        "disagreements": _disagreements(pairs, scores) if judging.quote_examples else [],
    }
    result["next_step"] = next_step(result, report)
    return result


def _by_example(scores: Sequence[Sequence[float | None]], chat_numbers: Sequence[int]) -> list[tuple[float, float]]:
    """Each example's mean scores, over those of its turns that the metric judges."""
    by_chat = defaultdict(list)
    for number, (control, adapted) in zip(chat_numbers, scores, strict=True):
        if control is not None and adapted is not None:
            by_chat[number].append((control, adapted))
    return [(fmean(a for a, _ in pairs), fmean(b for _, b in pairs)) for pairs in by_chat.values()]


def _generated_tokens(pairs: AnswerPairs) -> sections.Pair:
    """Over all answers, or over those where both models stopped if that saves less. So no runaway raises the saving."""
    everything = list(zip(pairs.control, pairs.adapted, strict=True))
    finished = [(control, adapted) for control, adapted in everything if control.stopped and adapted.stopped]
    totals: list[sections.Pair] = [
        {"before": sum(len(control.ids) for control, _ in each), "after": sum(len(adapted.ids) for _, adapted in each)}
        for each in (everything, finished)
    ]
    return min(totals, key=saving)


def _why_apart(pairs: AnswerPairs, report: Report | None, replace: bool) -> str | None:
    """Why a comparison is not the one that heads the folder's card, if it is not."""
    if pairs.against == "baseline":
        return "both models are adapted, so neither is a control."
    stored = report.evaluation if report else None
    if not stored or replace:
        return None
    if "data_digest" in stored:
        is_same_data = stored["data_digest"] == pairs.data_digest
    else:  # An earlier release kept only the count.
        is_same_data = stored["data"] == pairs.data
    return None if is_same_data else f"its verdict is on other data ({stored['data']}). --replace puts this one there."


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


def _disagreements(pairs: AnswerPairs, scores: Scores) -> list[sections.Disagreement]:
    """Those where the scores differ most, either way."""

    def gap(i: int) -> float:
        # An answer's variety differs with the other answers, even where the two models wrote the same.
        scored = (each[i] for name, each in scores.items() if name != "variety")
        return sum(abs(a - b) for a, b in scored if a is not None and b is not None)

    n = _QUOTED_CHARACTERS
    return [
        {
            "prompt": pairs.prompts[i][-n:],
            "reference": pairs.control[i].reference[-n:],
            "control": pairs.control[i].text[-n:],
            "adapted": pairs.adapted[i].text[-n:],
        }
        for i in sorted(filter(gap, range(len(pairs.prompts))), key=gap, reverse=True)[:_N_QUOTED]
    ]
