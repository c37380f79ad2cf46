"""Build the rows of a new token table from those of the old one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

Weighting = Callable[[int], list[float]]


def toward_last(n_pieces: int) -> list[float]:
    """For input rows: what follows a token depends most on how it ends."""
    return [0.5 ** (n_pieces - 1 - i) for i in range(n_pieces)]


def toward_first(n_pieces: int) -> list[float]:
    """For output rows: a token is due wherever its first piece was."""
    return [0.5**i for i in range(n_pieces)]


def toward_both_ends(n_pieces: int) -> list[float]:
    """For tied rows, which do both jobs."""
    return [first + last for first, last in zip(toward_first(n_pieces), toward_last(n_pieces), strict=True)]


def evenly(n_pieces: int) -> list[float]:
    """The plain mean, which Fast Vocabulary Transfer prescribes."""
    return [1.0] * n_pieces


def compose(table: torch.Tensor, sources: Sequence[Sequence[int]], weighting: Weighting) -> torch.Tensor:
    """Row `i` is the weighted mean of the rows `sources[i]`: bit-equal for one, and the table's mean for none."""
    rows = table[[ids[0] if ids else 0 for ids in sources]]
    mean = table.mean(dim=0, dtype=torch.float32)
    for i, ids in enumerate(sources):
        if not ids:
            rows[i] = mean
        elif len(ids) > 1:
            weights = torch.tensor(weighting(len(ids)), device=table.device)
            rows[i] = (weights / weights.sum()) @ table[list(ids)].float()
    return rows


def replace_data(parameter: torch.nn.Parameter, data: torch.Tensor) -> None:
    """Resize a parameter in place, so that ties, and optimizers that hold it, still hold."""
    parameter.grad = None
    # A change of dtype makes autograd forget the old shape, which it keeps for as long as any old output lives.
    parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data = data
