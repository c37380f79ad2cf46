"""Run a freshly swapped model on a few training examples, to see how it fares and what its LM head is given."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# Enough labelled positions for a mean and a scale. Of a long example, only the end is read.
_N_POSITIONS, _MAX_TOKENS = 512, 512
MAX_EXAMPLES = 64
N_DAMPED_DIRECTIONS = 1
_MAX_LOST_NATS, _MAX_ROUNDING_NATS = 1.0, 0.02


@dataclass(frozen=True)
class Calibration:
    """Many models' last hidden states share a mean that dwarfs what tells them apart: Pythia's is 12 times as large.

    A step along it moves a token's logit everywhere at once. `damp` scales it down to a typical direction.
    """

    directions: torch.Tensor
    """The dominant directions of the hidden states, one a row."""
    excess: torch.Tensor
    """The share of each that `damp` removes."""
    hidden_l1: float
    """The mean L1 norm of a damped hidden state: how far a logit moves if each weight of its row moves by 1."""
    damage: str
    """What is wrong with the model, if anything is."""

    def damp(self, rows: torch.Tensor) -> torch.Tensor:
        return _damp(rows, self.directions, self.excess)


@torch.no_grad()
def calibrate(model: Any, batches: Iterable[Mapping[str, Any]], new_ids: torch.Tensor) -> Calibration | None:
    """`batches` hold one example each. Returns None if they have too few labels to go by."""
    inputs: list[torch.Tensor] = []
    hidden, losses, on_kept = [], [], []
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    was_training = model.training
    try:
        model.eval()
        for batch in batches:
            ids, labels = batch["input_ids"][0], batch.get("labels", batch["input_ids"])[0]
            if not len(labelled := (labels[1:] >= 0).nonzero()):
                continue
            window = slice(max(int(labelled[-1]) + 2 - _MAX_TOKENS, 0), int(labelled[-1]) + 2)
            logits = model(input_ids=ids[None, window].to(model.device), use_cache=False).logits[0, :-1]
            targets = labels[window][1:].to(logits.device)
            hidden.append(inputs.pop()[0, :-1][targets >= 0].float().cpu())
            kept = (targets >= 0) & ~torch.isin(targets, new_ids.to(logits.device))
            log_probabilities = logits[kept].float().log_softmax(dim=-1)
            losses.append(-log_probabilities.gather(1, targets[kept, None]).cpu())
            on_kept.append(
                log_probabilities.index_fill(1, new_ids.to(logits.device), -math.inf).logsumexp(dim=-1).cpu()
            )
            if sum(map(len, hidden)) >= _N_POSITIONS:
                break
    finally:
        hook.remove()
        model.train(was_training)
    if sum(map(len, hidden)) <= N_DAMPED_DIRECTIONS:
        return None
    states = torch.cat(hidden)
    damage = _damage(states, torch.cat(losses), torch.cat(on_kept), logits.shape[-1])
    states = states.nan_to_num(0, 0, 0)
    _, scales, directions = torch.linalg.svd(states, full_matrices=False)
    n = min(N_DAMPED_DIRECTIONS, len(scales) - 1)
    directions, excess = directions[:n].clone(), 1 - scales[n] / scales[:n].clamp(min=1e-12)
    return Calibration(directions, excess, float(_damp(states, directions, excess).abs().sum(dim=1).mean()), damage)


@torch.no_grad()
def bears_bfloat16(model: Any, ids: list[int]) -> bool:
    """Whether a float32 model predicts alike under autocast. Pythia's activations leave bfloat16 too few digits."""
    inputs, was_training = torch.tensor([ids[-_MAX_TOKENS:]], device=model.device), model.training
    exact = model.eval()(input_ids=inputs).logits[0].log_softmax(dim=-1)
    with torch.autocast(model.device.type, torch.bfloat16):
        rounded = model(input_ids=inputs).logits[0].float().log_softmax(dim=-1)
    model.train(was_training)
    return float((exact.exp() * (exact - rounded)).sum(dim=-1).mean()) < _MAX_ROUNDING_NATS


def _damp(rows: torch.Tensor, directions: torch.Tensor, excess: torch.Tensor) -> torch.Tensor:
    directions, excess = directions.to(rows.device), excess.to(rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        return (rows.float() - (rows.float() @ directions.T * excess) @ directions).to(rows.dtype)


def _damage(states: torch.Tensor, losses: torch.Tensor, on_kept: torch.Tensor, vocab_size: int) -> str:
    """Judged where a kept token is due, since the model should predict those about as well as it did."""
    if not (states.isfinite().all() and losses.isfinite().all()):
        return "its outputs are not finite"
    if len(losses) and (lost := -float(on_kept.mean())) > _MAX_LOST_NATS:
        return f"where a kept token is due, the new ones take {1 - math.exp(-lost):.0%} of the probability"
    if len(losses) and float(losses.mean()) > math.log(vocab_size) + _MAX_LOST_NATS:
        return f"it predicts the kept tokens worse than chance, at a loss of {float(losses.mean()):.1f}"
    return ""
