"""The one seam into a trainer: a mixin with upstream's signatures, which `attach` puts in front of the stock class."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import CommitInfo
from transformers import TrainerCallback
from trl import SFTTrainer

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import PAGE_FILE
from vocabx_hf.folders.guards import claimed
from vocabx_hf.hints import AnyTrainer, FastTokenizer, Model
from vocabx_hf.measure.quality import examples_within, measure_quality
from vocabx_hf.model.hardware import is_sharded, keep_packed_layout
from vocabx_hf.model.head import evaluating
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import new_ids, swap_metadata, unwrapped
from vocabx_hf.tokenizer.manifest import ANY_SPLIT_KEY, WORD_PATTERN_KEY, is_adapted, manifest_of
from vocabx_hf.training import checks, upstream
from vocabx_hf.training.collators import check_has_labels
from vocabx_hf.training.distillation.loss import DistillationLoss
from vocabx_hf.training.distributed.processes import run_and_gather, run_on_main, say
from vocabx_hf.training.distributed.sharded_head import GatherHead
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.embeddings.head_calibration import calibrate
from vocabx_hf.training.embeddings.head_rows import head_trains
from vocabx_hf.training.embeddings.learning_rate import EmbeddingLrCallback
from vocabx_hf.training.saving.adapters import AdapterSaver
from vocabx_hf.training.saving.outputs import Outputs
from vocabx_hf.training.saving.resume import adopt_checkpoint, checkpoint_to_resume, load_renamed_weights
from vocabx_hf.training.splits.batches import BatchResplitter
from vocabx_hf.training.swap import Swap

_Stock = SFTTrainer if TYPE_CHECKING else object


@dataclass
class Run:
    """All that vocabx keeps for one trainer."""

    swap: Swap
    outputs: Outputs
    embedding_lr: EmbeddingLrCallback
    announces: bool
    """Whether training ends by naming the results' folder."""
    loss: DistillationLoss | None = None
    resplitter: BatchResplitter | None = None


def attach(trainer: AnyTrainer, swap: Swap, *, announces: bool = True, dtype: torch.dtype | None = None) -> None:
    """Look after a trainer whose model has this vocabulary. `dtype` is that of the exports."""
    check_mergeable(trainer.model)
    checks.check_sharding(trainer)
    keep_packed_layout(trainer.model)

    # The mixin goes behind a user's subclass, whose methods then reach ours through `super()`.
    own, stock = type(trainer), upstream.stock_class(trainer)
    layer = type(stock.__name__, (VocabXMixin, stock), {"__module__": __name__})
    trainer.__class__ = layer if own is stock else type(own.__name__, (own, layer), {"__module__": own.__module__})
    trainer.vocabx = run = Run(swap, Outputs(trainer, swap, dtype), EmbeddingLrCallback(trainer, swap), announces)

    if swap.teacher:
        trainer.add_callback(_TeacherCheck(run))
    if trainer.model is not unwrapped(trainer.model):
        lora.train_embeddings(trainer, swap.tokenizer, swap.request)
        trainer.add_callback(lora.GradientMask(trainer.model, swap.request))
        trainer.model.save_pretrained = AdapterSaver(trainer.model, swap)
    trainer.add_callback(GatherHead(trainer.model))  # Before the next, whose probe calls the head.
    trainer.add_callback(run.embedding_lr)


class VocabXMixin(_Stock):  # type: ignore[misc, valid-type]
    vocabx: Run

    def train(self, resume_from_checkpoint: str | bool | None = None, *arguments: Any, **keywords: Any) -> Any:
        """Train, calibrate, export, score and push."""
        run = self.vocabx
        with ExitStack() as stack:
            run_on_main(lambda: stack.enter_context(claimed(run.outputs.folder)))
            checkpoint = checkpoint_to_resume(run.outputs.folder, resume_from_checkpoint)
            _prepare(self, run, checkpoint)
            start = time.monotonic()
            try:
                result = super().train(str(checkpoint) if checkpoint else None, *arguments, **keywords)
            finally:
                run.embedding_lr.release()
                if run.swap.teacher:
                    run.swap.teacher.release()
            _finish(self, run, start)
        return result

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Batches are resplit here, after any collator and before their labels are counted."""
        resplit, batches = self.vocabx.resplitter, epoch_iterator
        if resplit:
            batches = (resplit(batch, self.state.global_step) for batch in iter(epoch_iterator.__next__, None))
        samples = super().get_batch_samples(batches, num_batches, device)
        if resplit and resplit.was_used:
            swap_metadata(unwrapped(self.model).config)[ANY_SPLIT_KEY] = True
        return samples

    def compute_loss(
        self, model: Model, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Evaluation keeps the stock loss."""
        if self.vocabx.loss and self.model.training and not return_outputs:
            return self.vocabx.loss(model, inputs, num_items_in_batch)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint is saved as ever. Any other save is an export, which stock loaders read."""
        run = self.vocabx
        folder = Path(output_dir or run.outputs.folder)
        if not _internal_call:
            run.outputs.export(folder)
            if self.args.push_to_hub:
                self.push_to_hub()
            return
        super().save_model(output_dir, _internal_call=True)
        if self.args.should_save and not (folder / "tokenizer.json").exists():
            run.swap.tokenizer.save_pretrained(folder)  # FSDP's sharded checkpoints have none to resume with.

    def create_model_card(self, *_: Any, tags: str | Iterable[str] | None = None, **__: Any) -> None:
        """TRL's would overwrite README.md at each checkpoint. Ours is written with each export."""
        self.vocabx.outputs.add_tags(tags)

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **keywords: Any,
    ) -> CommitInfo:
        """One commit of a verified folder. It has always ended by the time that this returns."""
        outputs = self.vocabx.outputs
        outputs.export(outputs.folder)
        self.create_model_card(tags=keywords.get("tags"))
        return run_on_main(lambda: outputs.push(commit_message, token, revision, private))


def _prepare(trainer: AnyTrainer, run: Run, checkpoint: Path | None) -> None:
    swap = run.swap
    if checkpoint:
        adopt_checkpoint(checkpoint, trainer, swap)
    checks.check_other_models(trainer)

    swap.before = None
    run.outputs.forget()
    if swap.report:
        swap.report.forget_measurements()
    if isinstance(trainer, SFTTrainer):
        check_has_labels(trainer)
        if is_adapted(swap.tokenizer) and _can_resplit(swap.tokenizer):
            context = getattr(unwrapped(trainer.model).config.get_text_config(), "max_position_embeddings", None)
            # A teacher would tell the student to go on with a loop.
            run.resplitter = BatchResplitter(swap.tokenizer, trainer.args, context, loops=not swap.teacher)
    # A sharded model runs only once training has begun, and a checkpoint was saved before any calibration.
    if not (new_ids(trainer.model) or checkpoint or is_sharded(trainer)):
        _calibrate(trainer, swap, undo=True)
    run.embedding_lr.prepare(checkpoint)
    if checkpoint:  # Only now: the rates are measured on the first weights.
        load_renamed_weights(checkpoint, trainer)
    if swap.teacher:
        run.loss = DistillationLoss(trainer, swap.teacher, swap.tokenizer)
        run_and_gather(run.loss.compute_ahead)


def _finish(trainer: AnyTrainer, run: Run, start: float) -> None:
    try:
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
            load_renamed_weights(Path(trainer.state.best_model_checkpoint), trainer)
        _calibrate(trainer, run.swap)
    finally:  # Hours of training are saved, whatever else fails.
        if run.swap.report:
            run.swap.report.add_training_time((time.monotonic() - start) * trainer.args.world_size)
        run.outputs.export(run.outputs.folder)
    if run.swap.scored and run.swap.report:
        # A sharded model needs every process to answer.
        run_and_gather(lambda: _score(trainer, run, run.swap.scored), trainer.args.should_save or is_sharded(trainer))
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    if run.announces:
        page = f", and its report is {run.outputs.folder / PAGE_FILE}" if run.swap.report else ""
        say(f"the model is in {run.outputs.folder}{page}.")


def _can_resplit(tokenizer: FastTokenizer) -> bool:
    """Earlier releases did not record the base's word pattern, and some baselines' encoders are not BPE."""
    return WORD_PATTERN_KEY in manifest_of(tokenizer) and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"


def _calibrate(trainer: AnyTrainer, swap: Swap, undo: bool = False) -> None:
    """Each process does the same, so that none is left with other weights."""
    if swap.calibration and is_adapted(swap.tokenizer) and head_trains(trainer.model):
        with trainer.accelerator.autocast():
            calibrate(trainer.model, trainer.processing_class, swap.calibration, undo=undo)


def _score(trainer: AnyTrainer, run: Run, examples: Sequence[Example]) -> None:
    """Put the trained model's quality in the report. The model is saved by now, and no fault here is fatal."""
    report = run.swap.report
    try:
        examples = examples_within(examples, trainer.processing_class, trainer.args.max_length)
        if report and examples:
            say(f"scoring the model on {len(examples):,} evaluation examples, for the report.")
            with run.outputs.changing_report(), evaluating(trainer.model), trainer.accelerator.autocast():
                quality, _ = measure_quality(trainer.model, trainer.processing_class, examples, report)
                report.set_quality(quality)
            for warning in quality.get("warnings", ()):
                say(warning)
    except Exception as error:  # Memory, above all.
        say(f"the model is saved, but could not be scored: {first_line(error)}. Use `vocabx bench` on the folder.")


class _TeacherCheck(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not (self._run.loss and self._run.loss.was_used):
            raise VocabXError(
                "The trainer's own compute_loss leaves the teacher out. Have it call super().compute_loss, without "
                "return_outputs, or use SFTTrainer's."
            )
