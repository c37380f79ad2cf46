"""Adapt a model, train its control on the same examples, and judge the two."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vocabx_hf.folders import ANSWERS_FILE, control_folder, holds_trained_model, work_folder
from vocabx_hf.folders.writing import staged_output
from vocabx_hf.measure.evaluation import Judging, compare
from vocabx_hf.measure.generation import LengthLimit
from vocabx_hf.measure.held_out import HeldOut
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.options import VocabXConfig
from vocabx_hf.progress import warn
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, sections
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.recipes.adapt import Job, adapt_model


def judge_against_control(
    job: Job,
    learn: Callable[[VocabXConfig], Vocabulary],
    adapted: Path,
    answers: list[Answer],
    held_out: HeldOut,
    cap: LengthLimit,
    judging: Judging,
    output: Path,
    overwrite: bool,
) -> sections.Evaluation:
    """`adapted` holds the model that gave `answers`, and is to become `output`. The control goes beside that."""
    warn(f"training the control, with the base's vocabulary, into {control_folder(output)}.")
    with staged_output(control_folder(output), overwrite) as draft:
        _, theirs = adapt_model(
            replace(job, checkpoints=None), lambda: learn(VocabXConfig(method=CONTROL)), draft, held_out.turns, cap
        )
    return compare(str(adapted), held_out, theirs, answers, judging, work_folder(output) / ANSWERS_FILE)


def would_displace_better(report: Report, output: Path) -> bool:
    """Whether a model that was judged worse would take the place of a trained one that was not."""
    if not (report.is_worse and holds_trained_model(output)):
        return False
    earlier = stored_report(str(output))
    return not (earlier and earlier.is_worse)
