"""Look after one trainer once its vocabulary is swapped: resuming, exporting, scoring, the card and the push."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTTrainer

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import PAGE_FILE, model_files
from vocabx_hf.measure.quality import examples_within, measure_quality
from vocabx_hf.model.hardware import is_sharded, keep_packed_layout, local_part
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.progress import warn
from vocabx_hf.publish.hub import push_folder
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.tokenizer.loading import reading
from vocabx_hf.training import checks
from vocabx_hf.training.collators import check_has_labels
from vocabx_hf.training.distillation.loss import DistillationLoss
from vocabx_hf.training.distributed.processes import from_first, on_all, together
from vocabx_hf.training.distributed.sharded_head import GatherHead
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.embeddings.learning_rate import EmbeddingLrCallback
from vocabx_hf.training.saving.adapters import AdapterSaver
from vocabx_hf.training.saving.export import export_model
from vocabx_hf.training.saving.resume import adopt_checkpoint
from vocabx_hf.training.swap import Swap


class TrainerHooks:
    """Takes the place of a few of the stock trainer's methods, for one trainer object."""

    def __init__(
        self,
        trainer: Any,
        swap: Swap,
        eval_examples: Sequence[Any] = (),
        *,
        announces: bool = True,
        dtype: Any = None,
    ) -> None:
        """`announces` says whether training ends by naming the results' folder. `dtype` is that of the exports."""
        check_mergeable(trainer.model)
        keep_packed_layout(trainer.model)
        checks.check_sharding(trainer)
        self._trainer, self._swap, self._eval_examples, self._announces = trainer, swap, eval_examples, announces
        self._dtype = dtype or unwrapped(trainer.model).dtype
        self._output = Path(trainer.args.output_dir)
        self._tags = set(getattr(trainer, "_tag_names", ()))
        self._exports: dict[Path, Any] = {}
        self._pushes: dict[Any, tuple[Any, str]] = {}
        self._loss: DistillationLoss | None = None
        methods: list[Any] = [self.train, self.save_model, self.create_model_card, self.push_to_hub]
        self._stock = _override(trainer, *methods, *([self.compute_loss] if swap.teacher else ()))
        if swap.teacher:
            trainer.add_callback(_TeacherCheck(lambda: bool(self._loss and self._loss.was_used)))
        if trainer.model is not unwrapped(trainer.model):
            lora.train_embeddings(trainer, swap.tokenizer, swap.request)
            trainer.add_callback(lora.GradientMask(trainer.model, swap.request))
            trainer.model.save_pretrained = AdapterSaver(trainer.model, swap.tokenizer)
        trainer.add_callback(GatherHead(trainer.model))  # Before the next, whose calibration calls the head.
        self._embedding_lr = EmbeddingLrCallback(trainer)
        trainer.add_callback(self._embedding_lr)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        trainer, checkpoint = self._trainer, resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self._output)
        if checkpoint and Path(checkpoint).is_dir():
            adopt_checkpoint(Path(checkpoint), trainer, self._swap)
        checks.check_other_models(trainer)
        if isinstance(trainer, SFTTrainer):
            check_has_labels(trainer)
        self._swap.before = None
        self._exports.clear()
        if self._swap.report:
            self._swap.report.forget_measurements()
        self._embedding_lr.prepare(Path(checkpoint) if checkpoint else None)
        start = time.monotonic()
        if self._swap.teacher:
            self._loss = DistillationLoss(trainer, self._swap.teacher, self._swap.tokenizer)
            together(self._loss.compute_ahead)
        try:
            result = self._stock.train(trainer, resume_from_checkpoint, *arguments, **keywords)
        finally:
            self._embedding_lr.release()
            if self._swap.teacher:
                self._swap.teacher.release()
        if report := self._swap.report:
            seconds = (time.monotonic() - start) * trainer.args.world_size
            report.cost["training_seconds"] = round(report.cost.get("training_seconds", 0) + seconds, 2)
        self._export(self._output)
        self._score()
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
        if self._announces and trainer.args.should_save:
            page = f", and its report is {self._output / PAGE_FILE}" if self._swap.report else ""
            warn(f"the model is in {self._output}{page}.")
        return result

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Evaluation keeps the stock loss."""
        if self._loss and self._trainer.model.training and not return_outputs:
            return self._loss(model, inputs, num_items_in_batch)
        return self._stock.compute_loss(self._trainer, model, inputs, return_outputs, num_items_in_batch)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """A checkpoint is saved as ever. Any other save is an export, which stock loaders read."""
        if _internal_call:
            self._stock.save_model(self._trainer, output_dir, _internal_call=True)
            folder = Path(output_dir or self._output)
            if self._trainer.args.should_save and not (folder / "tokenizer.json").exists():
                self._swap.tokenizer.save_pretrained(folder)  # FSDP's sharded checkpoints have none to resume with.
            return
        self._export(Path(output_dir or self._output))
        if self._trainer.args.push_to_hub:
            self._trainer.push_to_hub()

    def create_model_card(self, *_: Any, tags: str | Iterable[str] | None = None, **__: Any) -> None:
        """TRL's would overwrite README.md at each checkpoint. Ours is written with each export."""
        if added := ({tags} if isinstance(tags, str) else set(tags or ())) - self._tags:
            self._tags |= added
            self._update_report()

    def push_to_hub(self, commit_message: str | None = None, *_: Any, **keywords: Any) -> str:
        self._export(self._output)
        self.create_model_card(tags=keywords.get("tags"))
        asked = {name: value for name, value in keywords.items() if value is not None}
        return from_first(lambda: self._push(commit_message, asked))

    def _score(self) -> None:
        """Put the trained model's quality in the report. A sharded model needs every process to answer."""
        if self._eval_examples and self._swap.report:
            together(self._measure, self._trainer.args.should_save or is_sharded(self._trainer))

    def _measure(self) -> None:
        """The model is saved by now, and no fault here is fatal."""
        trainer, tokenizer, report = self._trainer, self._swap.tokenizer, self._swap.report
        say = warn if trainer.args.should_save else lambda _: None
        was_training, was_exported = trainer.model.training, self._is_exported(self._output)
        try:
            if report and (examples := examples_within(self._eval_examples, tokenizer, trainer.args.max_length)):
                say(f"scoring the model on {len(examples):,} evaluation examples, for the report.")
                measure_quality(trainer.model, tokenizer, examples, report)
                for warning in report.quality.get("warnings", ()) if report.quality else ():
                    say(warning)
                self._update_report(was_exported)
        except Exception as error:  # Memory, above all.
            say(f"the model is saved, but could not be scored: {first_line(error)}. Use `vocabx bench` on the folder.")
        finally:
            trainer.model.train(was_training)

    def _export(self, folder: Path) -> None:
        trainer, swap = self._trainer, self._swap
        if on_all(self._is_exported(folder)):
            return
        model, processor, writes = trainer.model, trainer.processing_class, trainer.args.should_save
        export = functools.partial(export_model, tags=self._tags, dtype=self._dtype, writes=writes)
        with reading(unwrapped(model).name_or_path, **swap.access):
            together(lambda: export(model, processor, swap.report, folder))
        self._exports[folder.resolve()] = self._state(folder)

    def _is_exported(self, folder: Path) -> bool:
        return self._exports.get(folder.resolve()) == self._state(folder)

    def _state(self, folder: Path) -> Any:
        """Differs once the model, the tokenizer or the folder's files have changed."""
        root, tokenizer = unwrapped(self._trainer.model), self._swap.tokenizer
        sums = [float(local_part(weights).sum(dtype=torch.float32)) for weights in root.parameters()]
        settings = (root.config, root.generation_config, tokenizer, tokenizer.chat_template)
        return repr((sums, settings, _files(folder) if self._trainer.args.should_save else None))

    def _update_report(self, is_exported: bool | None = None) -> None:
        """Bring the card of the latest export up to date, if that holds the model as it is."""
        if self._is_exported(self._output) if is_exported is None else is_exported:
            if self._swap.report and self._trainer.args.should_save:
                write_report(self._swap.report, self._output, self._tags)
            self._exports[self._output.resolve()] = self._state(self._output)

    def _push(self, message: str | None, asked: dict[str, Any]) -> str:
        args = self._trainer.args
        repo_id = self._trainer.hub_model_id or args.hub_model_id or self._output.absolute().name
        target = (repo_id, asked.get("revision", args.hub_revision))
        files, address = self._pushes.get(target, (None, ""))
        if files != _files(self._output):
            address = push_folder(
                self._output,
                repo_id,
                private=asked.get("private", args.hub_private_repo is not False),
                token=asked.get("token", args.hub_token),
                revision=target[1],
                message=message,
            )
            self._pushes[target] = (_files(self._output), address)
            warn(f"pushed {address}")
        return address


class _TeacherCheck(TrainerCallback):
    def __init__(self, was_used: Callable[[], bool]) -> None:
        self._was_used = was_used

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._was_used():
            raise VocabXError(
                "The trainer's own compute_loss leaves the teacher out. Have it call super().compute_loss, without "
                "return_outputs, or use SFTTrainer's."
            )


def _files(folder: Path) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model_files(folder)]


def _override(trainer: Any, *methods: Callable[..., Any]) -> Any:
    """Put `methods` in front of the stock class's, but behind those of a user's subclass. Returns the stock class."""
    own = type(trainer)
    stock = next(kind for kind in own.__mro__ if kind.__module__.startswith(("trl.", "transformers.")))
    if own is stock:
        vars(trainer).update({method.__name__: method for method in methods})
    else:
        layer = type(stock.__name__, (stock,), {method.__name__: staticmethod(method) for method in methods})
        trainer.__class__ = type(own.__name__, (own, layer), {"__module__": own.__module__})
    return stock
