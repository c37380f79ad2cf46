"""The one seam into a trainer: a mixin with upstream's signatures, which `attach` puts in front of the stock class."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import trl
from huggingface_hub import CommitInfo
from transformers import Trainer, TrainerCallback

from vocabx_hf.corpus.examples import Example
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import PAGE_FILE
from vocabx_hf.folders.writing import lock_output
from vocabx_hf.hints import AnyTrainer, FastTokenizer
from vocabx_hf.measure.quality import examples_within, measure_quality
from vocabx_hf.model.hardware import is_sharded, keep_packed_layout
from vocabx_hf.model.head import evaluating
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import context_length, swap_metadata, unwrapped
from vocabx_hf.progress import optional
from vocabx_hf.report import PASSING, Report, saving
from vocabx_hf.tokenizer.manifest import ANY_SPLIT_KEY, WORD_PATTERN_KEY, is_adapted, manifest_of
from vocabx_hf.training import checks, upstream
from vocabx_hf.training.collators import check_has_labels
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.embeddings.learning_rate import EmbeddingLrCallback
from vocabx_hf.training.embeddings.sharding import GatherHead
from vocabx_hf.training.integrations import unsloth
from vocabx_hf.training.processes import run_and_gather, run_on_main, say
from vocabx_hf.training.saving.adapters import AdapterSaver
from vocabx_hf.training.saving.export import Outputs
from vocabx_hf.training.saving.resume import adopt_checkpoint, checkpoint_to_resume, load_renamed_weights
from vocabx_hf.training.stages.running import Stages
from vocabx_hf.training.swap import Swap
from vocabx_hf.training.token_dropout.batches import BatchResplitter

_Stock = trl.SFTTrainer if TYPE_CHECKING else object


@dataclass
class Run:
    """All that vocabx keeps for one trainer."""

    swap: Swap
    outputs: Outputs
    embedding_lr: EmbeddingLrCallback
    announces: bool
    """Whether training ends by naming the results' folder."""
    stages: Stages | None = None
    """Until a run in two stages has ended."""
    resplitter: BatchResplitter | None = None
    is_training: bool = False
    """Whether our `train` has been entered."""


class _RefuseBypass(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._run.is_training:
            raise VocabXError(
                "Training began without the callback's train(), so the model would not be exported. Call "
                "trainer.train(), and in a subclass's train() call super().train()."
            )


def add_mixin(trainer: AnyTrainer) -> None:
    """Best done before `__init__`, which may wrap the methods that it finds, as Unsloth's does.

    The mixin goes behind a user's subclass, whose methods then reach ours through `super()`.
    """
    if not isinstance(trainer, VocabXMixin):
        own, stock = type(trainer), upstream.stock_class(trainer)
        layer = type(stock.__name__, (VocabXMixin, stock), {"__module__": __name__})
        trainer.__class__ = layer if own is stock else type(own.__name__, (own, layer), {"__module__": own.__module__})


def attach(trainer: AnyTrainer, swap: Swap, *, draft: Path | None = None, dtype: torch.dtype | None = None) -> None:
    """Look after a trainer whose model has this vocabulary.

    A command has the model exported to its `draft`, and not to `output_dir`. `dtype` is that of the exports.
    """
    check_mergeable(trainer.model)
    checks.check_sharding(trainer)
    keep_packed_layout(trainer.model)

    checks.check_holds_tokenizer(trainer, swap.tokenizer)
    add_mixin(trainer)
    outputs = Outputs(trainer, swap, draft or Path(trainer.args.output_dir), dtype)
    trainer.vocabx = run = Run(swap, outputs, EmbeddingLrCallback(trainer, swap), announces=draft is None)
    run.stages = Stages(trainer, swap, outputs, swap.plan) if swap.plan else None

    if trainer.model is not unwrapped(trainer.model):
        lora.train_embeddings(trainer, swap.tokenizer, swap.request)
        trainer.add_callback(lora.GradientMask(trainer.model, swap.request))
        trainer.model.save_pretrained = AdapterSaver(trainer.model, swap)
    unsloth.take_over_saving(trainer.model, outputs.export)
    trainer.add_callback(_RefuseBypass(run))
    trainer.add_callback(GatherHead(trainer.model))  # Before the next, whose probe calls the head.
    trainer.add_callback(run.embedding_lr)


class VocabXMixin(_Stock):  # type: ignore[misc, valid-type]
    vocabx: Run

    def train(self, resume_from_checkpoint: str | bool | None = None, *arguments: Any, **keywords: Any) -> Any:
        """Train, export, judge, score and push."""
        run, stock_train = self.vocabx, super().train

        def fit(checkpoint: Path | None) -> Any:
            _prepare(self, run, checkpoint)
            run.is_training = True
            try:
                result = stock_train(str(checkpoint) if checkpoint else None, *arguments, **keywords)
            finally:
                run.is_training = False
                run.embedding_lr.release()
            if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
                with optional("some of the best checkpoint's weights could not be loaded, and are the last step's"):
                    load_renamed_weights(Path(self.state.best_model_checkpoint), self)
            return result

        with ExitStack() as stack:
            run_on_main(lambda: stack.enter_context(lock_output(run.outputs.folder)))
            start = time.monotonic()
            if run.stages:
                result = run.stages.train(fit, resume_from_checkpoint)
            else:
                result = fit(checkpoint_to_resume(Path(self.args.output_dir), resume_from_checkpoint))
            _finish(self, run, time.monotonic() - start)
        return result

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Batches are resplit here, after any collator and before their labels are counted."""
        resplit, batches = self.vocabx.resplitter, epoch_iterator
        if resplit:
            batches = (resplit(batch, self.state.global_step) for batch in iter(epoch_iterator.__next__, None))
        samples = super().get_batch_samples(batches, num_batches, device)
        if resplit and resplit.has_taught_stripping:
            swap_metadata(unwrapped(self.model).config)[ANY_SPLIT_KEY] = True
        return samples

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint is saved as ever. Any other save is an export, which stock loaders read."""
        run = self.vocabx
        folder = Path(output_dir or run.outputs.folder)
        if not _internal_call:
            run.outputs.export(folder)
            if self.args.push_to_hub:
                self.push_to_hub()
            return
        with _without_hub_token(self.args):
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

    if not run.stages:
        swap.before = None
    run.outputs.forget()
    if swap.report:
        swap.report.forget_measurements()
    run.resplitter = None
    if isinstance(trainer, trl.SFTTrainer):
        check_has_labels(trainer)
    # TRL's other trainers compare answers, which must stay as they are. Axolotl's extends transformers' own.
    is_supervised = isinstance(trainer, trl.SFTTrainer) or upstream.stock_class(trainer) is Trainer
    if is_supervised and is_adapted(swap.tokenizer) and _can_resplit(swap.tokenizer):
        context = context_length(trainer.model)
        fuses_prose = swap.report is not None and swap.report.options.get("own_answers") is True
        run.resplitter = BatchResplitter(
            swap.tokenizer, trainer.args, context, swap.disabled_steps, trainer.data_collator, fuses_prose
        )
    run.embedding_lr.prepare(checkpoint)
    if checkpoint:  # Only now: the rates are measured on the first weights.
        load_renamed_weights(checkpoint, trainer)


def _finish(trainer: AnyTrainer, run: Run, seconds: float) -> None:
    """The weights come first. Nothing after the export changes them, and only a failed push is an error."""
    swap, outputs = run.swap, run.outputs
    if swap.report:
        swap.report.add_training_time(seconds * trainer.args.world_size)
    outputs.export(outputs.folder)

    if run.resplitter and run.resplitter.has_only_misunderstood:
        say("the collator's batches hold more than ids and labels, so training showed no other splits and no loops.")
    # A sharded model needs every process to answer.
    answers = trainer.args.should_save or is_sharded(trainer)
    if run.stages:
        stages, run.stages = run.stages, None
        run_and_gather(lambda: _judge(run, stages), answers)
        stages.clean_up()
        swap.before = swap.plan = None
    if swap.scored and swap.report:
        run_and_gather(lambda: _score(trainer, run, swap.scored), answers)
    with optional("the model is saved, but its figures could not be logged"):
        _log_results(trainer, swap.report)
    if run.announces:
        page = f", and its report is {outputs.folder / PAGE_FILE}" if swap.report else ""
        say(f"the model is in {outputs.folder}{page}.")
    if trainer.args.push_to_hub:
        trainer.push_to_hub()


def _log_results(trainer: AnyTrainer, report: Report | None) -> None:
    """Through the trainer, so that W&B and TensorBoard show them."""
    if report and is_adapted(trainer.vocabx.swap.tokenizer):
        logs = {"vocabx/answer_tokens_saved": saving(report.written_tokens)}
        if result := report.evaluation:
            logs["vocabx/generated_tokens_saved"] = saving(result["generated_tokens"])
            logs["vocabx/verdict"] = (result["verdict"] in PASSING) - report.is_worse
        trainer.log(logs)


def _can_resplit(tokenizer: FastTokenizer) -> bool:
    """Earlier releases did not record the base's word pattern, and some baselines' encoders are not BPE."""
    return WORD_PATTERN_KEY in manifest_of(tokenizer) and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"


def _judge(run: Run, stages: Stages) -> None:
    consequence = "the model is saved, but could not be judged, which `vocabx evaluate` can do"
    with optional(consequence), run.outputs.changing_report():
        stages.judge()


def _score(trainer: AnyTrainer, run: Run, examples: Sequence[Example]) -> None:
    """Put the trained model's quality in the report."""
    report = run.swap.report
    parallelism = getattr(trainer.args, "parallelism_config", None)
    if getattr(parallelism, "cp_size", 1) * getattr(parallelism, "sp_size", 1) > 1:
        # Accelerate has taken the attention masks away for good, so padded prompts would get wrong answers.
        say("a model that is split by context cannot be scored here. `vocabx bench` can score the saved one.")
        return
    with optional("the model is saved, but could not be scored, which `vocabx bench` can do"):
        examples = examples_within(examples, trainer.processing_class, trainer.args.max_length)
        if report and examples:
            say(f"scoring the model on {len(examples):,} evaluation examples, for the report.")
            with run.outputs.changing_report(), evaluating(trainer.model), trainer.accelerator.autocast():
                quality, _ = measure_quality(trainer.model, trainer.processing_class, examples, report)
                report.set_quality(quality)
            for warning in quality.get("warnings", ()):
                say(warning)


@contextmanager
def _without_hub_token(args: Any) -> Iterator[None]:
    """A checkpoint holds the pickled arguments, and people share checkpoints."""
    names = ("hub_token", "push_to_hub_token", "model_init_kwargs")
    held = {name: value for name in names if (value := getattr(args, name, None))}
    for name, value in held.items():
        setattr(args, name, {**value, "token": None} if isinstance(value, dict) else None)
    try:
        yield
    finally:
        for name, value in held.items():
            setattr(args, name, value)
