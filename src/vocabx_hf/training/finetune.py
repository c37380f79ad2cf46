"""The fine-tune that `vocabx adapt` and the demo run, for those with no script of their own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.shapes import is_chat
from vocabx_hf.model.hardware import has_fast_bfloat16
from vocabx_hf.options import Recipe
from vocabx_hf.progress import bar
from vocabx_hf.training.run import Run

# 3e-4 suits SmolLM2-135M. Larger models want less: this gives 1.4e-4 at 0.6B parameters and 4e-5 at 8B.
_LEARNING_RATE, _AT_PARAMETERS = 3e-4, 135e6


def fine_tune(model: Any, tokenizer: Any, rows: Sequence[Any], recipe: Recipe, folder: Path) -> Any:
    """Train an adapted model on its answers (or on all of a plain text), and export it to `folder`."""
    peft_config = None
    if recipe.lora_rank:
        from peft import LoraConfig

        peft_config = LoraConfig(
            r=recipe.lora_rank,
            lora_alpha=2 * recipe.lora_rank,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
    data_set = _tokenized(rows, tokenizer, recipe.max_length)
    n_steps = recipe.epochs * len(data_set) / recipe.batch_size
    args = SFTConfig(
        output_dir=str(folder),
        num_train_epochs=recipe.epochs,
        learning_rate=recipe.learning_rate or _default_learning_rate(model, recipe),
        per_device_train_batch_size=recipe.batch_size,
        warmup_steps=round(0.05 * n_steps),
        max_length=None,
        seed=recipe.seed,
        bf16=has_fast_bfloat16(),
        use_cpu=not torch.accelerator.is_available(),
        gradient_checkpointing=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(model, args, train_dataset=data_set, processing_class=tokenizer, peft_config=peft_config)
    Run(trainer, tokenizer)
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    with bar("Fine-tuning", 1) as show:
        trainer.add_callback(_Progress(show))
        trainer.train()
    return trainer.model


def _default_learning_rate(model: Any, recipe: Recipe) -> float:
    if recipe.lora_rank:
        return _LEARNING_RATE
    return _LEARNING_RATE * min(_AT_PARAMETERS / model.num_parameters(), 1) ** 0.5


class _Progress(TrainerCallback):
    def __init__(self, show: Any) -> None:
        self._show = show

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._show(state.global_step / state.max_steps)


def _tokenized(rows: Sequence[Any], tokenizer: Any, max_length: int) -> Dataset:
    """Tokenized here, since Arrow would fill the keys that a tool call lacks with nulls.

    Plain text is cut into windows, so none is lost. A chat that is too long keeps its end.
    """
    renderer, examples = Renderer(tokenizer), []
    for row in rows:
        document, chat = renderer.render(row), is_chat(row)
        text = document.text + ("" if chat else tokenizer.eos_token or "")
        encoded = tokenizer(text, add_special_tokens=not chat, return_offsets_mapping=True, verbose=False)
        answers = [(start, end if chat else len(text)) for start, end in document.answers()]
        ids = encoded["input_ids"]
        labels = [
            i if not answers or any(start < offsets[1] <= end for start, end in answers) else -100
            for i, offsets in zip(ids, encoded["offset_mapping"], strict=True)
        ]
        starts = [max(len(ids) - max_length, 0)] if answers else range(0, max(len(ids) - 1, 1), max_length)
        examples += [{"input_ids": ids[at : at + max_length], "labels": labels[at : at + max_length]} for at in starts]
    return Dataset.from_list(examples)
