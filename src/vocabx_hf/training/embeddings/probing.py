"""Run a freshly swapped model on a few training examples, to see how it fares and what its LM head is given."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vocabx_hf.hints import Model
from vocabx_hf.model.head import evaluating, run_head

# Enough labelled positions for a mean and a scale. Of a long example, only the end is read.
_N_POSITIONS, MAX_TOKENS = 512, 512
MAX_EXAMPLES = 64
N_DAMPED_DIRECTIONS = 1
_MAX_LOST_NATS, _MAX_ROUNDING_NATS = 1.0, 0.02


@dataclass(frozen=True)
class Probe:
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


def probe(model: Model, batches: Iterable[Mapping[str, Any]], new_ids: torch.Tensor) -> Probe | None:
    """Returns None if the batches have too few labels to go by."""
    hidden, losses, on_kept = [], [], []
    with evaluating(model):
        for batch in batches:
            run = run_head(model, batch, _N_POSITIONS)
            if run is None:
                continue
            new_ids = new_ids.to(run.logits.device)
            kept = ~torch.isin(run.labels, new_ids)
            log_probabilities = run.logits[kept].log_softmax(dim=-1)
            hidden.append(run.hidden.cpu())
            losses.append(-log_probabilities.gather(1, run.labels[kept, None]).cpu())
            on_kept.append(log_probabilities.index_fill(1, new_ids, -math.inf).logsumexp(dim=-1).cpu())
            vocab_size = run.logits.shape[-1]
            if sum(map(len, hidden)) >= _N_POSITIONS:
                break
    if sum(map(len, hidden)) <= N_DAMPED_DIRECTIONS:
        return None

    with torch.autocast("cpu", enabled=False):
        return _summary(torch.cat(hidden), torch.cat(losses), torch.cat(on_kept), vocab_size)


def _summary(states: torch.Tensor, losses: torch.Tensor, on_kept: torch.Tensor, vocab_size: int) -> Probe:
    damage = _damage(states, losses, on_kept, vocab_size)
    states = states.nan_to_num(0, 0, 0)
    _, scales, directions = torch.linalg.svd(states, full_matrices=False)
    n = min(N_DAMPED_DIRECTIONS, len(scales) - 1)
    directions, excess = directions[:n].clone(), 1 - scales[n] / scales[:n].clamp(min=1e-12)
    return Probe(directions, excess, float(_damp(states, directions, excess).abs().sum(dim=1).mean()), damage)


@torch.no_grad()
def is_stable_in_bfloat16(model: Model, ids: list[int]) -> bool:
    """Whether a float32 model predicts alike under autocast. Pythia's activations leave bfloat16 too few digits."""
    inputs, was_training = torch.tensor([ids[-MAX_TOKENS:]], device=model.device), model.training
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
