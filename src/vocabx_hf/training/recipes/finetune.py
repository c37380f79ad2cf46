"""The fine-tune that `vocabx adapt` and the demo run, for those with no script of their own."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model, Processor
from vocabx_hf.model.hardware import best_device, has_fast_bfloat16
from vocabx_hf.options import FinetuneConfig
from vocabx_hf.progress import bar, warn
from vocabx_hf.training import upstream
from vocabx_hf.training.embeddings.probing import is_stable_in_bfloat16
from vocabx_hf.training.labels import labelled_ids, training_data
from vocabx_hf.training.saving.resume import latest_checkpoint
from vocabx_hf.training.stages.first_stage import FirstStage
from vocabx_hf.training.swap import Swap
from vocabx_hf.training.trainer import attach

# 3e-4 suits SmolLM2-135M. Larger models want less: this gives 1.4e-4 at 0.6B parameters and 4e-5 at 8B.
_LEARNING_RATE, _AT_PARAMETERS = 3e-4, 135e6
# Bytes for each weight that trains in float32: itself, its gradient, and Adam's two moments.
_TRAINED_BYTES = 16
_N_LOSS_LINES = 20
# A kill loses at most this much training, and a short run spends no time or disk on checkpoints.
_SECONDS_BETWEEN_CHECKPOINTS = 900


def check_fits(model: Model, recipe: FinetuneConfig) -> None:
    """Refuse, before anything is learnt, a run whose weights and optimizer alone are too large for the GPU."""
    if not torch.cuda.is_available():
        return
    _, total = torch.cuda.mem_get_info()
    frozen = model.get_memory_footprint()
    needed = frozen if recipe.lora_rank else _TRAINED_BYTES * model.num_parameters()
    if needed <= total:
        return
    # LoRA holds the weights as they are stored, and needs room beside them for the activations.
    advice = "--lora-rank 16" if frozen < 0.8 * total else "--load-in-4bit"
    raise VocabXError(
        f"Training this model takes {needed / 1e9:.0f} GB before any activations, and the GPU has {total / 1e9:.0f} "
        f"GB. Pass {advice}."
    )


def fine_tune(
    model: Model,
    processor: Processor,
    swap: Swap,
    examples: Sequence[Example],
    recipe: FinetuneConfig,
    folder: Path,
    dtype: torch.dtype,
    checkpoints: Path | None,
) -> None:
    """Train an adapted model on its answers (or on all of a plain text), and export it in `dtype`.

    `checkpoints` is a folder that only this job uses. If a killed run left it, training goes on from there.
    """
    resumes = bool(checkpoints and _can_resume(checkpoints, swap))
    peft_config = None
    if recipe.lora_rank:
        from peft import LoraConfig

        peft_config = LoraConfig(
            r=recipe.lora_rank,
            lora_alpha=2 * recipe.lora_rank,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
    data_set, collator = training_data(examples, processor, recipe.max_length)
    has_images = collator is not None
    if not getattr(model, "is_quantized", False):
        model.to(best_device())
    first_ids = labelled_ids(examples[0], swap.tokenizer, Renderer(swap.tokenizer))[1]
    rate = recipe.learning_rate or _default_learning_rate(model, recipe) * recipe.rate_factor
    n_steps = recipe.epochs * len(data_set) / recipe.batch_size
    args = SFTConfig(
        output_dir=str(checkpoints or folder),
        num_train_epochs=recipe.epochs,
        learning_rate=rate,
        per_device_train_batch_size=recipe.batch_size,
        warmup_steps=round(0.05 * n_steps),
        max_length=None if has_images else recipe.max_length,
        seed=recipe.seed,
        bf16=has_fast_bfloat16() and _suits_bfloat16(model, first_ids),
        fp16=torch.cuda.is_available() and model.dtype == torch.float16,
        use_cpu=best_device() == "cpu",
        gradient_checkpointing=torch.cuda.is_available(),
        save_strategy="no",
        save_total_limit=1,
        report_to=list(recipe.report_to) or "none",
        logging_steps=max(round(n_steps / _N_LOSS_LINES), 1),
        remove_unused_columns=not has_images,
        dataset_kwargs={"skip_prepare_dataset": has_images},
    )
    upstream.use_one_gpu(args)
    trainer = SFTTrainer(model, args, collator, data_set, processing_class=processor, peft_config=peft_config)
    attach(trainer, swap, draft=folder, dtype=dtype)
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    with bar("Fine-tuning", 1) as show:
        trainer.add_callback(_Progress(show))
        if checkpoints:
            trainer.add_callback(_TimedCheckpoints())
        trainer.train(resume_from_checkpoint=resumes)


def _can_resume(checkpoints: Path, swap: Swap) -> bool:
    has_first_stage = checkpoints.exists() and swap.plan and FirstStage(swap.plan.output).is_finished
    return bool(has_first_stage or latest_checkpoint(checkpoints))


def _suits_bfloat16(model: Model, ids: list[int]) -> bool:
    return is_stable_in_bfloat16(model, ids) if model.dtype == torch.float32 else model.dtype == torch.bfloat16


def _default_learning_rate(model: Model, recipe: FinetuneConfig) -> float:
    if recipe.lora_rank:
        return _LEARNING_RATE
    return _LEARNING_RATE * min(_AT_PARAMETERS / model.num_parameters(), 1) ** 0.5


class _TimedCheckpoints(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS:
            control.should_save, self._saved_at = True, time.monotonic()


class _Progress(TrainerCallback):
    def __init__(self, show: Any) -> None:
        self._show = show

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._show(state.global_step / state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs and not sys.stderr.isatty():  # A terminal has the bar.
            warn(f"step {state.global_step:,} of {state.max_steps:,}, loss {float(logs['loss']):.3f}.")
