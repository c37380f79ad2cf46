"""Build a new embedding matrix from the rows of the old one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch
from tokenizers import Tokenizer

_QUOTED = re.compile(r' ?"\w[^"]*"')

Weighting = Callable[[int], list[float]]


def toward_last(n_tokens: int) -> list[float]:
    """For input embeddings: what follows a token depends most on how it ends."""
    return [0.5 ** (n_tokens - 1 - i) for i in range(n_tokens)]


def toward_first(n_tokens: int) -> list[float]:
    """For the LM head: a token is due wherever its first base token was."""
    return [0.5**i for i in range(n_tokens)]


def toward_both_ends(n_tokens: int) -> list[float]:
    """For tied embeddings, which do both jobs."""
    return [first + last for first, last in zip(toward_first(n_tokens), toward_last(n_tokens), strict=True)]


def evenly(n_tokens: int) -> list[float]:
    """The plain mean, which Fast Vocabulary Transfer prescribes."""
    return [1.0] * n_tokens


def without_wrapping(base: Tokenizer, ids: list[int]) -> list[int]:
    """A quoted value's tokens, less its quotes. With them, all the values of a key would start nearly alike."""
    if not _QUOTED.fullmatch(base.decode(ids)):
        return ids
    return [i for i in ids if base.decode([i]).strip(' "')] or ids


def compose(matrix: torch.Tensor, sources: Sequence[Sequence[int]], weighting: Weighting) -> torch.Tensor:
    """Row `i` is the weighted mean of the rows `sources[i]`: bit-equal for one, and the matrix's mean for none."""
    rows = matrix[[ids[0] if ids else 0 for ids in sources]]
    mean = matrix.mean(dim=0, dtype=torch.float32)
    for i, ids in enumerate(sources):
        if not ids:
            rows[i] = mean
        elif len(ids) > 1:
            weights = torch.tensor(weighting(len(ids)), device=matrix.device)
            rows[i] = (weights / weights.sum()) @ matrix[list(ids)].float()
    return rows


def replace_data(parameter: torch.nn.Parameter, data: torch.Tensor) -> None:
    """Resize a parameter in place, so that ties, and optimizers that hold it, still hold."""
    parameter.grad = None
    # A change of dtype makes autograd forget the old shape, which it keeps for as long as any old output lives.
    parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data = data
