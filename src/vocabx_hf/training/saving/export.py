"""The one way in which a model becomes a folder for serving."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.folders.writing import atomic_folder
from vocabx_hf.hints import Model, Processor
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.saving import save_weights, take_part_in_saving
from vocabx_hf.progress import optional, stage
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import update_report
from vocabx_hf.report import Report
from vocabx_hf.report.digests import name_weights
from vocabx_hf.tokenizer.loading import repo_file

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def export_model(
    model: Model,
    processor: Processor,
    report: Report | None,
    folder: Path,
    seen: SeenPrompts | None = None,
    *,
    tags: Iterable[str] = (),
    dtype: Any = None,
    writes: bool = True,
) -> None:
    """Write whole, plain weights with their tokenizer, or nothing. The rest is optional, and is drawn afterwards.

    An adapter is merged, and the model is left as it was. If it is sharded, every process must call this, whether
    or not it `writes`.
    """
    base = unwrapped(model).name_or_path
    with stage("Saving the model"), take_part_in_saving(model) as tensors:
        if not writes:
            return
        with atomic_folder(folder) as draft:
            save_weights(model, tensors, draft, dtype)
            _save_processor(processor, base, draft)
            with optional("the model is saved without its base's licence, which you should copy in"):
                copy_licences(base, draft, folder)
            with optional("the model is saved without the list of its training prompts"):
                if seen:
                    seen.save(draft)
            with optional("the model is saved without its report"):
                if report:
                    name_weights(report, draft)
                    report.save(draft)
    with optional("the model is saved, but its page and its card could not be written"):
        if report:
            update_report(report, folder, tags)


def _save_processor(processor: Processor, base: str, folder: Path) -> None:
    """Without the report that our tokenizer saves beside itself."""
    tokenizer = getattr(processor, "tokenizer", processor)
    report, tokenizer.vocabx_report = getattr(tokenizer, "vocabx_report", None), None
    try:
        processor.save_pretrained(folder)
    finally:
        tokenizer.vocabx_report = report
    for name in _PROCESSOR_FILES:
        if not (folder / name).exists() and (path := repo_file(base, name)):
            shutil.copyfile(path, folder / name)
