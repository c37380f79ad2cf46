"""The whole job in one call: build, remap, fine-tune, measure, report, verify."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import release_memory

from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.quality import measure_quality
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.hardware import best_device, has_fast_bfloat16
from vocabx_hf.model.loading import load_for_answering, load_model
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import resize_and_remap_embeddings
from vocabx_hf.options import FinetuneConfig
from vocabx_hf.progress import stage
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.loading import load_tokenizer
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.distillation.teacher import Teacher
from vocabx_hf.training.recipes.finetune import fine_tune
from vocabx_hf.training.saving.export import export_model


def adapt_model(
    name: str,
    learn: Callable[[], tuple[Any, Vocabulary]],
    examples: Sequence[Any],
    eval_examples: Sequence[Any] | None,
    recipe: FinetuneConfig,
    folder: Path,
    load_in_4bit: bool = False,
    teacher_cache: Path | None = None,
) -> tuple[Report, list[Answer]]:
    """`learn` returns the base tokenizer and the new vocabulary. Quality is measured on the reloaded folder.

    With a `teacher_cache`, the model as it was is its own teacher.
    """
    report, device = _swap_and_train(name, learn, examples, recipe, folder, load_in_4bit, teacher_cache)
    release_memory()
    trained_on, answers = set(map(str, examples)), []
    if recipe.epochs and (unseen := [example for example in eval_examples or () if str(example) not in trained_on]):
        model = (
            load_model(str(folder), "auto", _four_bits(), device_map=device)
            if load_in_4bit
            else load_for_answering(str(folder))
        )
        answers = measure_quality(model, load_tokenizer(folder), unseen, report)
        if load_in_4bit and report.quality:
            report.quality["data"] += ", with the model loaded in 4 bits"
        write_report(report, folder)
        del model
        release_memory()
    with stage("Verifying the folder"):
        assert_valid(folder)
    return report, answers


def _swap_and_train(
    name: str,
    learn: Callable[[], tuple[Any, Vocabulary]],
    examples: Sequence[Any],
    recipe: FinetuneConfig,
    folder: Path,
    load_in_4bit: bool,
    teacher_cache: Path | None,
) -> tuple[Report, Any]:
    """Returns the report and the device that trained. No reference to the model outlives this."""
    with stage("Loading the model"):
        model = load_model(name, "auto", _four_bits() if load_in_4bit else None)
    stored_dtype = model.dtype
    if getattr(model, "is_quantized", False) and recipe.epochs and not recipe.lora_rank:
        raise VocabXError(f"{name} is quantised, so only an adapter can train on it. Pass --lora-rank 16.")
    check_mergeable(model)
    if recipe.epochs and not recipe.lora_rank:
        model.float()  # Half precision would round most steps away.
    base, vocabulary = learn()
    teacher = Teacher(name, teacher_cache, model, base, best_device()) if teacher_cache else None
    resize_and_remap_embeddings(model, base, vocabulary.tokenizer)
    if recipe.epochs:
        fine_tune(model, vocabulary, examples, recipe, folder, stored_dtype, teacher)
    else:
        export_model(model, vocabulary.tokenizer, vocabulary.report, folder)
    return vocabulary.report, model.device


def _four_bits() -> dict[str, Any]:
    """The settings of the QLoRA paper."""
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "bfloat16" if has_fast_bfloat16() else "float32",
    }
