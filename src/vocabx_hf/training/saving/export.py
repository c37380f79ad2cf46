"""The one way in which a model becomes a folder for serving."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.folders.writing import replacing
from vocabx_hf.hints import Model, Processor
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.saving import save_weights, take_part_in_saving
from vocabx_hf.progress import stage
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import write_report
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
    """Write whole, plain weights, the tokenizer, the report, the card and the base's licence: all of them, or none.

    An adapter is merged, and the model is left as it was. If it is sharded, every process must call this, whether
    or not it `writes`.
    """
    base = unwrapped(model).name_or_path
    with stage("Saving the model"), take_part_in_saving(model) as tensors:
        if not writes:
            return
        with replacing(folder) as draft:
            save_weights(model, tensors, draft, dtype)
            processor.save_pretrained(draft)
            for name in _PROCESSOR_FILES:
                if not (draft / name).exists() and (path := repo_file(base, name)):
                    shutil.copyfile(path, draft / name)
            copy_licences(base, draft, folder)
            if seen:
                seen.save(draft)
            if report:
                name_weights(report, draft)
                write_report(report, draft, tags)
