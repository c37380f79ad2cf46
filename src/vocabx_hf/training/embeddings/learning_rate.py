"""Give the new embeddings a learning rate of their own, in their first training run.

At a rate that suits the trained weights, a new embedding hardly leaves the mean of its base tokens'. An optimizer
has one rate a matrix, and Adam ignores the scale of gradients, so the new rows' step is taken and then multiplied.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.folders import UNTRAINED_KEY
from vocabx_hf.hints import AnyTrainer
from vocabx_hf.model.hardware import is_sharded
from vocabx_hf.model.merging import gathered
from vocabx_hf.model.remap import new_ids, swap_metadata, unwrapped
from vocabx_hf.training.embeddings.lora import embedding_modules, new_embeddings, original
from vocabx_hf.training.embeddings.probing import MAX_EXAMPLES, MAX_TOKENS, Probe, probe
from vocabx_hf.training.embeddings.sharding import Rows, find_rows, innermost
from vocabx_hf.training.labels import Labeller
from vocabx_hf.training.processes import run_on_main, say
from vocabx_hf.training.swap import Swap

# Each rate is a distance over the root of the number of steps, so that it means the same in any model and at any
# length of run. An input embedding's is in standard deviations of the kept ones, and a row of the head's in logits.
INPUT_DISTANCE, LOGIT_DISTANCE = 0.4, 20.0
_MAX_FACTOR = 1000
# Optimizers whose step is about the learning rate in size, whatever the weights are.
_ADAM = re.compile(r"(Paged|Fused|Stable|DeepSpeedCPU)?AdamW?(\dbit|Fp8)?")
_PLANS_FILE = "vocabx_rates.json"


class EmbeddingLrCallback(TrainerCallback):
    def __init__(self, trainer: AnyTrainer, swap: Swap) -> None:
        self._trainer, self._swap = trainer, swap
        self._plans: list[_Plan] = []
        self._boosts: list[_Boost] = []
        self._hooks: list[Any] = []

    def prepare(self, checkpoint: Path | None = None) -> None:
        """Measure the model. Call it before any checkpoint is loaded, so that a resumed run gets the same rates.

        A sharded model runs only once training has begun. It is measured then, and its checkpoints hold the result.
        """
        self._plans = []
        if "embedding_rate" in self._swap.disabled_steps:
            return
        if new_ids(self._trainer.model) and not is_sharded(self._trainer):
            batches = list(self._batches())
            self._plans = run_on_main(lambda: self._plan(batches))
        elif checkpoint:
            self._plans = run_on_main(lambda: _read_plans(checkpoint / _PLANS_FILE))

    def on_train_begin(
        self, args: Any, state: Any, control: Any, optimizer: torch.optim.Optimizer = None, **_: Any
    ) -> None:
        self.release()  # With auto_find_batch_size, training begins again after each out-of-memory error.
        ids = new_ids(self._trainer.model)
        if not ids or "embedding_rate" in self._swap.disabled_steps:
            return
        modules, inner = embedding_modules(self._trainer.model).values(), innermost(optimizer)
        found = [find_rows(optimizer, *new_embeddings(module, ids)) for module in modules]
        if not (any(found) and _ADAM.fullmatch(type(inner).__name__)):
            say(
                "the new embeddings learn no faster than the rest: that needs Adam or AdamW, and no tensor parallelism."
            )
            return
        if not self._plans:
            plans = self._plan(list(self._batches()))
            self._plans = run_on_main(lambda: plans)
        for plan, (rows, group) in ((plan, each) for plan, each in zip(self._plans, found, strict=False) if each):
            # DeepSpeed's warm-up schedulers start at 0, and do not say where they will go.
            rate = float(group.get("initial_lr") or group["lr"] or args.learning_rate)
            wanted = plan.distance / math.sqrt(state.max_steps)
            if 0 < rate < wanted:
                boost = _Boost(plan, rows, min(wanted / rate, _MAX_FACTOR))
                self._boosts.append(boost)
                self._hooks += [
                    inner.register_step_pre_hook(boost.before_step),
                    inner.register_step_post_hook(boost.after_step),
                ]

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._boosts and args.should_save and is_sharded(self._trainer):
            text = json.dumps([asdict(plan) for plan in self._plans], default=torch.Tensor.tolist)
            Path(args.output_dir, f"checkpoint-{state.global_step}", _PLANS_FILE).write_text(text)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        swap_metadata(unwrapped(self._trainer.model).config).pop(UNTRAINED_KEY, None)

    def release(self) -> None:
        """Call however training has ended. It undoes the new embeddings' part in a step that was interrupted."""
        for hook in self._hooks:
            hook.remove()
        for boost in self._boosts:
            if boost.before is not None:
                boost.rows.write(boost.rows.stepped, boost.before)
        self._boosts, self._hooks = [], []

    def _batches(self) -> Iterator[Mapping[str, Any]]:
        """The first examples, one a batch. DPO, GRPO and their like have no labels, so all of their text counts."""
        if self._swap.probed:
            labeller = Labeller(self._trainer.processing_class, MAX_TOKENS)
            yield from (labeller([example]) for example in self._swap.probed[:MAX_EXAMPLES])
            return
        for ids in run_on_main(lambda: list(map(self._ids_of, islice(self._trainer.train_dataset, MAX_EXAMPLES)))):
            if ids:
                yield dict.fromkeys(("input_ids", "labels"), torch.tensor([ids[-MAX_TOKENS:]]))

    def _ids_of(self, row: Mapping[str, Any]) -> list[int]:
        ids = [int(i) for name in row if name.endswith("_ids") and "rejected" not in name for i in row[name]]
        if ids or "prompt" not in row:
            return ids
        tokenizer = self._swap.tokenizer
        question = Renderer(tokenizer).question(parse_example({"prompt": row["prompt"]}, prompts_alone=True))
        return tokenizer.encode(question.prompt, add_special_tokens=not question.is_chat)

    def _plan(self, batches: list[Mapping[str, Any]]) -> list[_Plan]:
        """A plan for the input matrix and one for the head, or one for both. Sharded, every process takes part."""
        model = self._trainer.model
        embedding, head = (original(module).weight for module in embedding_modules(model).values())
        for_input = INPUT_DISTANCE * float(gathered(embedding)[::16].float().std(dim=0).mean())
        with self._trainer.accelerator.autocast():  # FlashAttention takes only half precision.
            calibration = probe(model, batches, torch.tensor(new_ids(model)))
        if calibration and calibration.damage:
            say(
                f"after the swap the model looks damaged: {calibration.damage}. If the base model is sound and "
                "the tokenizer is its own, compare the result with a control (method='none') before serving it."
            )
        for_head = LOGIT_DISTANCE / calibration.hidden_l1 if calibration and calibration.hidden_l1 else 0
        if head is embedding:
            return [_Plan(min(for_input, for_head), calibration)]
        return [_Plan(for_input, None), _Plan(for_head, calibration)]


def _read_plans(path: Path) -> list[_Plan]:
    plans = json.loads(path.read_text()) if path.exists() else []
    for plan in plans:
        if stored := plan["calibration"]:
            plan["calibration"] = Probe(**{k: torch.tensor(v) if isinstance(v, list) else v for k, v in stored.items()})
    return [_Plan(**plan) for plan in plans]


@dataclass(frozen=True)
class _Plan:
    distance: float
    calibration: Probe | None
    """Given for the head."""

    def damp(self, rows: torch.Tensor) -> torch.Tensor:
        return self.calibration.damp(rows) if self.calibration else rows


@dataclass
class _Boost:
    plan: _Plan
    rows: Rows
    factor: float
    before: torch.Tensor | None = None
    """During a step, the new embeddings as they were."""
    rounded_off: torch.Tensor | float = 0
    """What half precision has lost of the steps so far. It is added to the next."""

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """The rows step from zero, so that half precision cannot round the step away. It spares them weight decay."""
        rows, matrix = self.rows, self.rows.stepped
        if not rows.group_in(optimizer) or matrix.grad is None:  # DeepSpeed steps on one group at a time.
            return
        # Or Adam, which keeps little but the signs, would see only the mean.
        rows.write(matrix.grad, self.plan.damp(rows.read(matrix.grad)))
        self.before = rows.read(matrix)
        rows.write(matrix, torch.zeros_like(self.before))

    def after_step(self, *_: Any) -> None:
        if self.before is not None:
            step = self.rows.read(self.rows.stepped)
            exact = self.before.float() + self.factor * self.plan.damp(step.float()) + self.rounded_off
            stored = exact.to(step.dtype)
            self.rows.write(self.rows.stepped, stored)
            self.rounded_off = exact - stored
            self.before = None
