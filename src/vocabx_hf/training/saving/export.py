"""The one way in which a model becomes a folder for serving, and what each trainer has exported and pushed so far."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo

from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.folders import model_files
from vocabx_hf.folders.writing import atomic_folder
from vocabx_hf.hints import AnyTrainer, Model, Processor
from vocabx_hf.model.hardware import local_part
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.saving import save_weights, take_part_in_saving
from vocabx_hf.progress import optional, stage, warn
from vocabx_hf.publish.hub import push_folder
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import update_report
from vocabx_hf.report import Report
from vocabx_hf.report.digests import name_weights
from vocabx_hf.tokenizer.loading import reading, repo_file
from vocabx_hf.training import upstream
from vocabx_hf.training.processes import on_all, run_and_gather
from vocabx_hf.training.swap import Swap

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


class Outputs:
    """Neither an export nor a push is done twice for the same model."""

    def __init__(self, trainer: AnyTrainer, swap: Swap, folder: Path, dtype: torch.dtype | None) -> None:
        """`dtype` is that of the exports, if not the model's own."""
        self._trainer, self._swap = trainer, swap
        self._dtype = dtype or unwrapped(trainer.model).dtype
        self.folder = folder
        self._tags = upstream.card_tags(trainer)
        self._exported: dict[Path, str] = {}
        self._pushed: dict[tuple[str, str | None], tuple[Any, CommitInfo]] = {}

    def forget(self) -> None:
        self._exported.clear()

    def export(self, folder: Path) -> None:
        trainer, swap = self._trainer, self._swap
        if on_all(self._is_exported(folder)):
            return

        def write() -> None:
            options = {"tags": self._tags, "dtype": self._dtype, "writes": trainer.args.should_save}
            export_model(trainer.model, trainer.processing_class, swap.report, folder, swap.seen, **options)

        with reading(unwrapped(trainer.model).name_or_path, **swap.access):
            run_and_gather(write)
        self._exported[folder.resolve()] = self._state(folder)

    def add_tags(self, tags: str | Iterable[str] | None) -> None:
        added = ({tags} if isinstance(tags, str) else set(tags or ())) - self._tags
        if added:
            with self.changing_report():
                self._tags |= added

    @contextmanager
    def changing_report(self) -> Iterator[None]:
        """Afterwards, bring the card of the latest export up to date, if that holds the model as it is."""
        was_exported = self._is_exported(self.folder)
        yield
        if was_exported:
            if self._swap.report and self._trainer.args.should_save:
                update_report(self._swap.report, self.folder, self._tags)
            self._exported[self.folder.resolve()] = self._state(self.folder)

    def push(self, message: str | None, token: str | None, revision: str | None, private: bool | None) -> CommitInfo:
        args = self._trainer.args
        repo_id = self._trainer.hub_model_id or args.hub_model_id or self.folder.absolute().name
        revision = revision or args.hub_revision
        files, commit = self._pushed.get((repo_id, revision), (None, None))
        if commit is None or files != _files(self.folder):
            private = args.hub_private_repo is not False if private is None else private
            commit = push_folder(
                self.folder, repo_id, private=private, token=token or args.hub_token, revision=revision, message=message
            )
            self._pushed[repo_id, revision] = _files(self.folder), commit
            warn(f"pushed {commit.commit_url}")
        return commit

    def _is_exported(self, folder: Path) -> bool:
        return self._exported.get(folder.resolve()) == self._state(folder)

    def _state(self, folder: Path) -> str:
        """Differs once the model, the tokenizer or the folder's files have changed."""
        root, tokenizer = unwrapped(self._trainer.model), self._swap.tokenizer
        sums = [float(local_part(weights).sum(dtype=torch.float32)) for weights in root.parameters()]
        settings = (root.config, root.generation_config, tokenizer, tokenizer.chat_template)
        return repr((sums, settings, _files(folder) if self._trainer.args.should_save else None))


def _files(folder: Path) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model_files(folder)]
