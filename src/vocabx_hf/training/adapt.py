"""The whole job in one call: build, remap, fine-tune, measure, report, verify."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vocabx_hf.measure.quality import measure_quality
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.loading import load_model
from vocabx_hf.model.remap import resize_and_remap_embeddings
from vocabx_hf.options import Recipe
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import require_sound
from vocabx_hf.report import Report
from vocabx_hf.training.finetune import fine_tune
from vocabx_hf.vocabulary.origin import load_tokenizer, side_file

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def adapt_model(
    name: str,
    learn: Callable[[], tuple[Any, Any]],
    rows: Sequence[Any],
    eval_rows: Sequence[Any] | None,
    recipe: Recipe,
    folder: Path,
) -> tuple[Report, list[Answer]]:
    """`learn` returns the base tokenizer and the new one. Quality is measured on the reloaded folder."""
    model = load_model(name, "float32" if recipe.epochs else "auto")
    base, tokenizer = learn()
    report, answers = tokenizer.vocabx_report, []
    resize_and_remap_embeddings(model, base, tokenizer)
    if recipe.epochs:
        device = fine_tune(model, tokenizer, rows, recipe, folder).device
        del model
        trained_on = set(map(str, rows))
        if eval_rows := [row for row in eval_rows or () if str(row) not in trained_on]:
            answers = measure_quality(
                load_model(str(folder), "auto").to(device), load_tokenizer(folder), eval_rows, report
            )
    else:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    for path in filter(None, (side_file(name, filename) for filename in _PROCESSOR_FILES)):
        shutil.copyfile(path, folder / path.name)
    write_report(report, folder)
    require_sound(folder)
    return report, answers
