"""The fine-tune that `vocabx adapt` and the demo run, for those with no script of their own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from vocabx_hf.model.hardware import best_device, has_fast_bfloat16
from vocabx_hf.options import FinetuneConfig
from vocabx_hf.progress import bar
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.distillation.teacher import Teacher
from vocabx_hf.training.embeddings.probing import bears_bfloat16
from vocabx_hf.training.hooks import TrainerHooks
from vocabx_hf.training.recipes.labels import tokenize_examples
from vocabx_hf.training.swap import Swap

# 3e-4 suits SmolLM2-135M. Larger models want less: this gives 1.4e-4 at 0.6B parameters and 4e-5 at 8B.
_LEARNING_RATE, _AT_PARAMETERS = 3e-4, 135e6
# A student starts from weights that are right already, and a higher rate undoes them. New embeddings have their own.
_FROM_TEACHER = 0.05


def fine_tune(
    model: Any,
    vocabulary: Vocabulary,
    examples: Sequence[Any],
    recipe: FinetuneConfig,
    folder: Path,
    dtype: Any,
    teacher: Teacher | None = None,
) -> None:
    """Train an adapted model on its answers (or on all of a plain text), and export it in `dtype`."""
    tokenizer, peft_config = vocabulary.tokenizer, None
    if recipe.lora_rank:
        from peft import LoraConfig

        peft_config = LoraConfig(
            r=recipe.lora_rank,
            lora_alpha=2 * recipe.lora_rank,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
    data_set = tokenize_examples(examples, tokenizer, recipe.max_length)
    n_steps = recipe.epochs * len(data_set) / recipe.batch_size
    args = SFTConfig(
        output_dir=str(folder),
        num_train_epochs=recipe.epochs,
        learning_rate=recipe.learning_rate or _default_learning_rate(model, recipe) * (_FROM_TEACHER if teacher else 1),
        per_device_train_batch_size=recipe.batch_size,
        warmup_steps=round(0.05 * n_steps),
        max_length=None,
        seed=recipe.seed,
        bf16=has_fast_bfloat16() and _suits_bfloat16(model, data_set[0]["input_ids"]),
        fp16=torch.cuda.is_available() and model.dtype == torch.float16,
        use_cpu=best_device() == "cpu",
        gradient_checkpointing=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(model, args, train_dataset=data_set, processing_class=tokenizer, peft_config=peft_config)
    TrainerHooks(trainer, Swap(tokenizer, vocabulary.report, teacher=teacher), announces=False, dtype=dtype)
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    with bar("Fine-tuning", 1) as show:
        trainer.add_callback(_Progress(show))
        trainer.train()


def _suits_bfloat16(model: Any, ids: list[int]) -> bool:
    return bears_bfloat16(model, ids) if model.dtype == torch.float32 else model.dtype == torch.bfloat16


def _default_learning_rate(model: Any, recipe: FinetuneConfig) -> float:
    if recipe.lora_rank:
        return _LEARNING_RATE
    return _LEARNING_RATE * min(_AT_PARAMETERS / model.num_parameters(), 1) ** 0.5


class _Progress(TrainerCallback):
    def __init__(self, show: Any) -> None:
        self._show = show

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._show(state.global_step / state.max_steps)
