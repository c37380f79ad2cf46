"""Run a `Plan` on the trainer that it belongs to. `Stages.train` reads from top to bottom."""

from __future__ import annotations

import gc
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, TrainOutput

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import work_folder
from vocabx_hf.folders.writing import can_write
from vocabx_hf.hints import AnyTrainer
from vocabx_hf.measure.generation import LengthLimit, generate_answers
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.hardware import is_sharded
from vocabx_hf.model.head import evaluating
from vocabx_hf.model.remap import context_length, unwrapped
from vocabx_hf.publish.tables import verdict_sentence
from vocabx_hf.report.digests import digest
from vocabx_hf.tokenizer.loading import context_of, load_processor, reading, repo_file
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training import upstream
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.labels import training_data
from vocabx_hf.training.processes import run_on_main, say
from vocabx_hf.training.saving.export import Outputs
from vocabx_hf.training.saving.resume import checkpoint_to_resume, latest_checkpoint, method_of, tokenize_again
from vocabx_hf.training.stages.answerer import Answerer, identity_of
from vocabx_hf.training.stages.conversion import Conversion
from vocabx_hf.training.stages.engines import Engines
from vocabx_hf.training.stages.first_stage import FirstStage
from vocabx_hf.training.stages.plan import Plan, explain_one_stage, for_given_answers, second_stage_steps
from vocabx_hf.training.swap import Swap, announce, swap_in_trainer

# The second stage starts from weights that are right already. The new embeddings have a rate of their own.
SECOND_STAGE_RATE = 1 / 3
_PROGRESS_CALLBACKS = (DefaultFlowCallback, PrinterCallback, ProgressCallback)

Fit = Callable[[Path | None], TrainOutput]
"""Runs the stock trainer, from a checkpoint if one is given."""


class Stages:
    def __init__(self, trainer: AnyTrainer, swap: Swap, outputs: Outputs, plan: Plan) -> None:
        self._trainer, self._swap, self._outputs, self._plan = trainer, swap, outputs, plan
        self._first = FirstStage(plan.output)
        self._result: TrainOutput | None = None
        self._examples: Sequence[Example] | None = None
        """What the new vocabulary trains on, once it has been swapped in."""
        self._conversion: Conversion | None = None
        self._control = "the teacher"

    def train(self, fit: Fit, resume: str | bool | None) -> TrainOutput:
        """After an interruption, this may be called again."""
        plan, folder = self._plan, Path(self._trainer.args.output_dir)
        if plan.teacher is not None:
            return self._train_from_teacher(fit, checkpoint_to_resume(folder, resume))

        if self._result is None:
            is_latest = resume is True or (resume and Path(resume).resolve() == latest_checkpoint(folder.resolve()))
            if is_latest and self._first.is_finished:
                self._result = self._first.restore(self._trainer)
            else:
                checkpoint = checkpoint_to_resume(folder, resume)
                if self._examples is not None or self._must_take_one_stage(checkpoint):
                    return self._train_on_given_answers(fit, checkpoint)
                self._result = self._train_first_stage(fit, checkpoint)
        self._control, identity = run_on_main(lambda: (str(self._first.control), self._first.identity))

        say(f"stage 2 of 2: the new vocabulary, on the model's own answers. The control is in {self._control}.")
        checkpoint = run_on_main(lambda: latest_checkpoint(self._first.folder))
        if self._examples is None:
            _release_training_state(self._trainer)
            engines = Engines(self._trainer.model, self._trainer.processing_class, saved=self._control)
            self._convert(engines, identity, checkpoint)
        with self._on_own_answers(), self._as_second_stage(self._result.global_step):
            fit(checkpoint)
        return self._result

    def judge(self) -> None:
        """Put the verdict in the report of the exported model. If that is sharded, every process calls this."""
        trainer, report = self._trainer, self._swap.report

        def answer(turns: Sequence[Example], cap: LengthLimit) -> list[Answer]:
            with evaluating(trainer.model), trainer.accelerator.autocast():
                return generate_answers(trainer.model, trainer.processing_class, turns, cap, "Judging the model")

        folder = self._outputs.folder if trainer.args.should_save else None
        result = self._conversion and self._conversion.judge(answer, folder)
        if result and report:
            report.evaluation = result
            advice = f" Serve {self._control} in its place." if report.is_worse else ""
            say(verdict_sentence(result) + advice)

    def clean_up(self) -> None:
        """Once the model is saved. The script's own data is then tokenized with the new vocabulary."""
        self._first.forget()
        self._tokenize_given_data()

    def _train_first_stage(self, fit: Fit, checkpoint: Path | None) -> TrainOutput:
        say("stage 1 of 2: a plain fine-tune, which becomes the control.")
        self._check_data_is_as_given()
        self._first.forget()
        result = fit(checkpoint)
        self._first.save(self._trainer, self._outputs, result)
        return result

    def _train_from_teacher(self, fit: Fit, checkpoint: Path | None) -> TrainOutput:
        """The script's own training is then the second stage."""
        if self._examples is None:
            self._check_data_is_as_given()
            self._convert(*self._teacher(), checkpoint)
        with self._on_own_answers():
            return fit(checkpoint)

    def _train_on_given_answers(self, fit: Fit, checkpoint: Path | None) -> TrainOutput:
        if self._examples is None:
            plan = self._plan
            config = for_given_answers(plan.config, plan.examples, plan.base)
            self._swap_in(config, plan.examples, plan.evaluation or None, checkpoint)
            self._tokenize_given_data()
        if self._swap.before:
            return fit(checkpoint)
        with self._on_own_answers():  # `adapt` tokenizes for itself.
            return fit(checkpoint)

    def _must_take_one_stage(self, checkpoint: Path | None) -> bool:
        if checkpoint and method_of(checkpoint) == self._plan.config.method:
            return True  # The run began with its new vocabulary.
        obstacle = self._obstacle()
        if obstacle:
            explain_one_stage(obstacle, self._plan.config.own_answers is True or bool(self._plan.prompts))
        return bool(obstacle)

    def _obstacle(self) -> str:
        """Why this trainer could not change its model's shape between two stages, or train on other data."""
        trainer, before = self._trainer, self._swap.before
        has_images = any(example.images for example in self._plan.examples)
        reads_columns = before and before.inputs.data_collator and not trainer.args.remove_unused_columns
        obstacles = {
            "it is sharded": is_sharded(trainer) or getattr(trainer.args, "parallelism_config", None),
            "the script made its own optimizer": trainer.optimizer is not None and not trainer.state.global_step,
            "its adapter trains some of the base's tokens": lora.has_wrapped_embeddings(trainer.model),
            "the collator may read any of the data's columns": reads_columns and not has_images,
            "no folder can be made beside output_dir": not run_on_main(lambda: can_write(self._first.folder)),
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), "")

    def _check_data_is_as_given(self) -> None:
        before, now = self._swap.before, self._trainer.train_dataset
        if before and now is not before.prepared and _tally(now) != _tally(before.prepared):
            raise VocabXError(
                "trainer.train_dataset has other examples than the trainer was made with, and the second stage would "
                "train on those. Choose the examples before making the trainer, or pass own_answers=False."
            )

    def _teacher(self) -> tuple[Engines, str]:
        """With its identity."""
        teacher, processor = self._plan.teacher, self._trainer.processing_class
        is_named = isinstance(teacher, (str, os.PathLike))
        name = os.fspath(teacher) if is_named else unwrapped(teacher).name_or_path
        is_student = not is_named and unwrapped(teacher) is unwrapped(self._trainer.model)
        if not is_student and repo_file(name, "tokenizer_config.json"):
            own = load_processor(name)
            own.chat_template = own.chat_template or processor.chat_template
            processor = own
        if is_named:
            return Engines(name, processor), identity_of(name)
        return Engines(teacher, processor), digest(teacher.parameters())

    def _convert(self, engines: Engines, identity: str, checkpoint: Path | None) -> None:
        """Have the control answer, learn the vocabulary from its answers, and swap that in."""
        trainer, plan, model = self._trainer, self._plan, engines.model
        answerer = Answerer(engines, identity, plan.cache or work_folder(plan.output))
        context = context_of(model) if isinstance(model, str) else context_length(model)
        max_length = min(plan.max_length or trainer.args.max_length or sys.maxsize, context or sys.maxsize)
        # The plan has found the prompts of texts that came rendered, which the swap knows only as wholes.
        taught = self._swap.seen | SeenPrompts.of(plan.examples, Renderer(plan.base.tokenizer))
        with trainer.accelerator.autocast():
            self._conversion = conversion = Conversion(plan, answerer, taught, max_length)
        self._swap.seen |= conversion.seen
        self._swap_in(conversion.config, conversion.own.examples, conversion.measured or None, checkpoint)
        self._examples = conversion.own.training_examples

    def _swap_in(
        self, config: Any, examples: Sequence[Example], measured: Sequence[Example] | None, checkpoint: Path | None
    ) -> None:
        """A checkpoint's embeddings fit its own vocabulary, whatever would be learnt now."""
        plan = self._plan
        if checkpoint and method_of(checkpoint) == plan.config.method:
            vocabulary = Vocabulary.load(checkpoint, plan.base.tokenizer)
        else:
            with reading(unwrapped(self._trainer.model).name_or_path, **self._swap.access):
                vocabulary = run_on_main(lambda: plan.learn(config, examples, measured))
        with lora.rewrapping(self._trainer, self._swap.tokenizer, self._swap.request):
            swap_in_trainer(self._trainer, self._swap, self._swap.tokenizer, vocabulary)
        announce(vocabulary.report)
        self._examples = self._swap.probed = examples

    def _tokenize_given_data(self) -> None:
        if self._swap.before:
            tokenize_again(self._trainer, self._swap.before.inputs)

    @contextmanager
    def _on_own_answers(self) -> Iterator[None]:
        trainer, args, before = self._trainer, self._trainer.args, self._swap.before
        data_set, collator = training_data(self._examples or (), trainer.processing_class, self._plan.max_length)
        if collator:  # Images, which the script's collator would read from other columns.
            unused = {"remove_unused_columns": False, "eval_strategy": IntervalStrategy.NO}
            with _changed(trainer, train_dataset=data_set, data_collator=collator), _changed(args, **unused):
                yield
            return
        if before and before.inputs.data_collator and "labels" not in before.prepared.column_names:
            data_set = data_set.remove_columns("labels")  # The collator makes its own.
        if before and self._plan.teacher is not None:
            self._tokenize_given_data()  # For evaluation.
        with _changed(trainer, train_dataset=upstream.prepare_dataset(trainer, data_set, args.packing, None, "train")):
            yield

    @contextmanager
    def _as_second_stage(self, n_first_steps: int) -> Iterator[None]:
        """The script's callbacks, its evaluation and `trainer.state` belong to the first stage."""
        trainer, args = self._trainer, self._trainer.args
        step_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        n_first_steps = max(n_first_steps, 1)
        n_epoch_steps = math.ceil(len(trainer.train_dataset) / step_size)
        own_share = fmean(not example.learnt_spans for example in self._examples or ())
        n_steps = second_stage_steps(n_first_steps, n_epoch_steps, own_share)
        warmup = args.warmup_steps if args.warmup_steps < 1 else args.warmup_steps * n_steps // n_first_steps
        settings = {
            "output_dir": str(self._first.folder),
            "learning_rate": args.learning_rate * SECOND_STAGE_RATE,
            "max_steps": n_steps,
            "warmup_steps": warmup,
            "eval_strategy": IntervalStrategy.NO,
            "eval_on_start": False,
            "load_best_model_at_end": False,
            "save_strategy": SaveStrategy.EPOCH if args.save_strategy == "best" else args.save_strategy,
            "save_total_limit": 1,
        }
        handler = trainer.callback_handler
        callbacks = list(filter(_is_needed, handler.callbacks))
        _release_training_state(trainer)
        with _changed(args, **settings), _changed(handler, callbacks=callbacks), _changed(trainer, state=trainer.state):
            yield


def _tally(data_set: Any) -> Counter[int]:
    """Of its examples' ids, so that a script may still shuffle them or mask their labels."""
    return Counter(hash(tuple(map(int, row.get("input_ids", ())))) for row in data_set)


def _is_needed(callback: Any) -> bool:
    """Ours, and those of transformers that steer the loop and show its progress."""
    is_ours = type(callback).__module__.startswith("vocabx_hf.")
    return is_ours or isinstance(callback, _PROGRESS_CALLBACKS) or "ProgressCallback" in type(callback).__name__


def _release_training_state(trainer: AnyTrainer) -> None:
    """The optimizer's memory is wanted for answering, and a data-parallel wrapper knows the old shapes."""
    for holder in (trainer, trainer.callback_handler):
        holder.optimizer = holder.lr_scheduler = None
    trainer.model_wrapped = trainer.model
    trainer.model.zero_grad()
    trainer.accelerator.free_memory()
    gc.collect()


@contextmanager
def _changed(holder: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(holder, name, value)
