"""The whole job in one call: build, remap, fine-tune, measure, report, verify; and the same again for a control."""

from __future__ import annotations

import hashlib
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate.utils import release_memory

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, control_folder, holds_trained_model, work_folder
from vocabx_hf.folders.writing import staged_output
from vocabx_hf.measure.evaluation import Judging, compare
from vocabx_hf.measure.generation import LengthLimit
from vocabx_hf.measure.held_out import HeldOut
from vocabx_hf.measure.quality import measure_quality
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.hardware import has_fast_bfloat16
from vocabx_hf.model.loading import load_for_answering, load_model
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import check_remappable
from vocabx_hf.options import FinetuneConfig, VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, sections
from vocabx_hf.tokenizer.loading import load_processor, load_tokenizer, stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.embeddings.probing import MAX_EXAMPLES as MAX_PROBED
from vocabx_hf.training.recipes.finetune import check_fits, fine_tune
from vocabx_hf.training.saving.export import export_model
from vocabx_hf.training.stages.plan import Plan
from vocabx_hf.training.swap import Swap, install_vocabulary


@dataclass(frozen=True)
class Job:
    """One model to adapt."""

    name: str
    examples: Sequence[Example]
    recipe: FinetuneConfig
    load_in_4bit: bool = False
    disabled_steps: Sequence[str] = ()
    plan: Plan | None = None
    """For two stages. The vocabulary that is learnt first is then a control's."""
    checkpoints: Path | None = None


@contextmanager
def checkpoint_folder(output: Path, *settings: Any) -> Iterator[Path]:
    """A folder beside `output` that only a run with the same `settings` finds again. It goes if the block succeeds."""
    work = work_folder(output)
    folder = work / f"run-{digest_of(*settings)}"
    for other in set(work.glob("run-*")) - {folder}:
        shutil.rmtree(other)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # It stays if it holds answers.
        work.rmdir()


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def adapt_model(
    job: Job,
    learn: Callable[[], Vocabulary],
    folder: Path,
    scored: Sequence[Example] = (),
    cap: LengthLimit | None = None,
) -> tuple[Report, list[Answer]]:
    """Returns the report, and the reloaded folder's answer at each turn of the `scored` examples."""
    report, device = _swap_and_train(job, learn, folder)
    release_memory()

    answers: list[Answer] = []
    if job.recipe.epochs and scored:
        if job.load_in_4bit:
            model = load_model(str(folder), "auto", _four_bits(), device_map=device)
        else:
            model = load_for_answering(str(folder))
        quality, answers = measure_quality(model, processor_for(str(folder), job.examples), scored, report, cap)
        if job.load_in_4bit:
            quality["data"] += ", with the model loaded in 4 bits"
        report.set_quality(quality)
        write_report(report, folder)
        del model
        release_memory()
    with stage("Verifying the folder"):
        assert_valid(folder)
    return report, answers


def _swap_and_train(job: Job, learn: Callable[[], Vocabulary], folder: Path) -> tuple[Report, Any]:
    """Returns the report and the device that trained. No reference to the model outlives this."""
    recipe = job.recipe
    with stage("Loading the model"):
        model = load_model(job.name, "auto", _four_bits() if job.load_in_4bit else None)
    stored_dtype, processor = model.dtype, processor_for(job.name, job.examples)
    base = getattr(processor, "tokenizer", processor)
    if getattr(model, "is_quantized", False) and recipe.epochs and not recipe.lora_rank:
        raise VocabXError(f"{job.name} is quantised, so only an adapter can train on it. Pass --lora-rank 16.")
    check_mergeable(model)
    check_remappable(model, base.backend_tokenizer)
    if recipe.epochs:
        check_fits(model, recipe)
    if recipe.epochs and not recipe.lora_rank:
        model.float()  # Half precision would round most steps away.

    vocabulary = learn()
    install_vocabulary(model, processor, base, vocabulary.tokenizer)
    if processor is not base:
        processor.chat_template = base.chat_template
    swap = Swap(base, vocabulary.report, plan=job.plan, disabled_steps=job.disabled_steps)
    swap.seen = SeenPrompts.load(job.name)
    if recipe.epochs:
        swap.seen |= SeenPrompts.of(job.examples, Renderer(base))
        swap.probed = random.Random(0).sample(list(job.examples), min(len(job.examples), MAX_PROBED))
        fine_tune(model, processor, swap, job.examples, recipe, folder, stored_dtype, job.checkpoints)
    else:
        export_model(model, processor, vocabulary.report, folder, swap.seen)
    assert swap.report
    return swap.report, model.device


def processor_for(name: str, examples: Sequence[Example]) -> Any:
    return load_processor(name) if any(example.images for example in examples) else load_tokenizer(name)


def _four_bits() -> dict[str, Any]:
    """The settings of the QLoRA paper."""
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "bfloat16" if has_fast_bfloat16() else "float32",
    }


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
