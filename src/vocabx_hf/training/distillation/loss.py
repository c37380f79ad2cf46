"""The student's loss. The teacher says which base token comes next, and the label how far the student's token reaches.

At each position the student's probabilities are summed by each token's first base token, and matched to the teacher's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, FastTokenizer, Model
from vocabx_hf.model.head import map_logits
from vocabx_hf.progress import track
from vocabx_hf.training.distillation.alignment import Aligned, Aligner
from vocabx_hf.training.distillation.teacher import N_LIKELIEST, Teacher
from vocabx_hf.training.examples import model_inputs
from vocabx_hf.training.splits.batches import example_spans

TEACHER_WEIGHT = 0.8


class _Targets(NamedTuple):
    """A row for each labelled position at which the teacher's token starts as the student's does."""

    rows: torch.Tensor
    """Its number among the labelled positions."""
    groups: torch.Tensor
    weights: torch.Tensor


class DistillationLoss:
    def __init__(self, trainer: AnyTrainer, teacher: Teacher, tokenizer: FastTokenizer) -> None:
        args = trainer.args
        if trainer.compute_loss_func or args.label_smoothing_factor or "nll" not in getattr(args, "loss_type", "nll"):
            raise VocabXError(
                "teacher= brings a loss of its own. Leave out compute_loss_func, loss_type and label_smoothing_factor."
            )
        self._trainer, self._teacher, self.was_used = trainer, teacher, False
        self._aligner = Aligner(tokenizer.backend_tokenizer, teacher.tokenizer)

    def compute_ahead(self) -> None:
        """Fill the teacher's cache, and free its memory. Processes start apart, so as to share the work."""
        trainer, args = self._trainer, self._trainer.args
        if self._teacher.cache and isinstance(examples := trainer.train_dataset, Sized):
            size = args.per_device_train_batch_size
            starts = list(range(0, len(examples), size))
            first = len(starts) * args.process_index // args.world_size
            for start in track(starts[first:] + starts[:first], "Running the teacher", len(starts)):
                batch = [model_inputs(trainer.train_dataset[i]) for i in range(start, min(start + size, len(examples)))]
                with trainer.accelerator.autocast():
                    self._teacher.targets([text for *_, text in self._texts(trainer.data_collator(batch))])
            self._teacher.release()

    def __call__(self, model: Model, inputs: Mapping[str, Any], n_items: Any) -> torch.Tensor:
        """`model` is the trainer's wrapped one. `n_items` counts the labels of a whole step, in all processes."""
        trainer, self.was_used = self._trainer, True
        labels = pad(inputs["labels"][:, 1:], (0, 1), value=-100)
        wanted, routed = labels >= 0, getattr(trainer, "aux_loss_enabled", False)
        given = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
        given |= {"use_cache": False} | ({"output_router_logits": True} if routed else {})
        with trainer.accelerator.autocast():
            targets = self._targets(inputs, wanted)
            use = partial(self._chunk_loss, labels[wanted], targets)
            output, losses = map_logits(trainer.model, partial(model, **given), wanted, use)
        loss = torch.stack(losses).sum()
        loss = loss / torch.as_tensor(wanted.sum() if n_items is None else n_items).clamp(min=1).to(loss.device)
        if n_items is not None and trainer.args.average_tokens_across_devices:
            loss = loss * trainer.accelerator.num_processes  # Their gradients are averaged.
        if routed:
            n_steps = 1 if n_items is None else trainer.args.gradient_accumulation_steps
            coefficient = getattr(trainer.model.config.get_text_config(), "router_aux_loss_coef", 0)
            loss = loss + getattr(trainer, "router_aux_loss_coef", coefficient) * output.aux_loss / n_steps
        return loss

    def _targets(self, inputs: Mapping[str, Any], wanted: torch.Tensor) -> _Targets:
        rows: list[int] = []
        groups, weights = [torch.zeros(0, N_LIKELIEST + 1, dtype=torch.long)], [torch.zeros(0, N_LIKELIEST + 1)]
        texts = list(self._texts(inputs))
        row_of = (wanted.flatten().cumsum(dim=0).view_as(wanted) - 1).tolist()
        for (row, start, text), targets in zip(texts, self._teacher.targets([t for *_, t in texts]), strict=True):
            indices = [index for _, index in text.matches]
            rows += [row_of[row][start + at - 1] for at, _ in text.matches]
            # The teacher's share takes the place of that much of the label's own group.
            own = torch.tensor([text.ids[text.positions[index]] for index in indices], dtype=torch.long)
            groups.append(torch.cat((own[:, None], targets["ids"][indices].long()), dim=1))
            weights.append(pad(targets["probabilities"][indices].float(), (1, 0), value=-1))
        return _Targets(torch.tensor(rows, dtype=torch.long), torch.cat(groups), torch.cat(weights))

    def _chunk_loss(self, labels: torch.Tensor, targets: _Targets, logits: torch.Tensor, start: int) -> torch.Tensor:
        """The summed loss of the labelled positions from `start` on."""
        totals = logits.logsumexp(dim=1)
        own = labels[start : start + len(logits), None].to(logits.device)
        loss = (totals - logits.gather(1, own)[:, 0]).sum()

        here = (targets.rows >= start) & (targets.rows < start + len(logits))
        by_group = self._by_group(logits, totals, (targets.rows[here] - start).to(logits.device), targets.groups[here])
        return loss - TEACHER_WEIGHT * (targets.weights[here].to(logits.device) * by_group).sum()

    def _by_group(
        self, logits: torch.Tensor, totals: torch.Tensor, rows: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        """For each of the rows, the student's log-probability of each group. `totals` normalise the logits."""
        aligner, device = self._aligner, logits.device
        kept, slots = aligner.kept_id[groups].to(device), aligner.slot[groups].to(device)
        wanted = torch.cat((kept.clamp(min=0), aligner.new_ids.to(device).expand(len(rows), -1)), dim=1)
        own, new = logits[rows[:, None], wanted].split((groups.shape[1], len(aligner.new_ids)), dim=1)
        own, new = own - totals[rows, None], new - totals[rows, None]
        # A slot of -1 reads the last column, which stays empty.
        sums = new.new_zeros(len(rows), aligner.n_slots + 1).index_add(1, aligner.new_slots.to(device), new.exp())
        mass = own.exp() * (kept >= 0) + sums.gather(1, slots % (aligner.n_slots + 1))
        return mass.clamp(min=1e-30).log()

    def _texts(self, inputs: Mapping[str, Any]) -> Iterator[tuple[int, int, Aligned]]:
        """(row, start, text) of each example that has a label, whether the batch is padded or packed."""
        for row, spans in enumerate(example_spans(inputs)):
            ids, labels = inputs["input_ids"][row].tolist(), inputs["labels"][row].tolist()
            for start, end in spans:
                own = [-100, *labels[start + 1 : end]]  # Nothing predicts an example's first token.
                if max(own) < 0:
                    continue
                text = self._aligner.align(ids[start:end], own)
                if text.matches:
                    yield row, start, text
