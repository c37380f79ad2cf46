"""Start a tied model's new rows so that each does both of its jobs.

As an input, a new token should look like its last piece: what follows depends on that. In the head it should score as
its first piece does, so that the model's choices among first pieces carry over. A mean of the two does neither well.
But the hidden states of a task's answers vary in few directions. So a row is the first piece's along those, and the
last piece's along all the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from vocabx_hf.hints import AnyTrainer, Model
from vocabx_hf.model.embedding_init import is_quoted
from vocabx_hf.model.head import evaluating, run_head
from vocabx_hf.model.merging import gathered
from vocabx_hf.model.remap import new_ids, starts_from_plain_mean
from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.distributed.processes import run_on_main
from vocabx_hf.training.embeddings.head_rows import add_to_head, head_trains
from vocabx_hf.training.embeddings.lora import embedding_modules, new_embeddings, original
from vocabx_hf.training.embeddings.optimizer_rows import FlatRows, find_rows
from vocabx_hf.training.embeddings.probing import N_POSITIONS, first_batches
from vocabx_hf.training.swap import Swap

# The head gets about this share of the directions that the sample spans, so the input keeps most of its row.
_SHARE_FOR_THE_HEAD = 0.2


class TiedRowsCallback(TrainerCallback):
    def __init__(self, trainer: AnyTrainer, swap: Swap) -> None:
        self._trainer, self._swap = trainer, swap
        # The rows of a model that came swapped may have been trained, by another tool or up to a checkpoint.
        self._are_fresh = swap.before is not None and not starts_from_plain_mean(swap.tokenizer)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, optimizer: torch.optim.Optimizer = None, **_: Any
    ) -> None:
        are_fresh, self._are_fresh = self._are_fresh and state.global_step == 0, False
        model = self._trainer.model
        embedding, head = embedding_modules(model).values()
        ids = new_ids(model)
        if not (are_fresh and ids and head_trains(model) and original(embedding).weight is original(head).weight):
            return
        with self._trainer.accelerator.autocast():
            states = _hidden_states(model, list(first_batches(self._trainer, self._swap)))
        if states is None:
            return

        matrix, pieces = gathered(original(embedding).weight), Pieces(self._swap.tokenizer)
        spelt = [_spelling(pieces, i) for i in ids]
        first, last = (matrix[[each[end] for each in spelt]].float() for end in (0, -1))
        rows = run_on_main(lambda: blend(first, last, states))

        add_to_head(model, torch.tensor(ids), rows - matrix[ids].float(), spare_inputs=False)
        held, _group = find_rows(optimizer, *new_embeddings(embedding, ids)) or (None, None)
        if isinstance(held, FlatRows):  # ZeRO steps on a copy of its own.
            held.write(held.stepped, rows.to(args.device))


def blend(first: torch.Tensor, last: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """Ridge regression of the logits that `first` gives these hidden states, shrunk toward `last`."""
    _, scales, directions = torch.linalg.svd(states, full_matrices=False)
    ridge = scales[int(_SHARE_FOR_THE_HEAD * len(scales))].square().clamp(min=1e-12)
    shares = scales.square() / (scales.square() + ridge)
    return last + ((first - last) @ directions.T * shares) @ directions


def _spelling(pieces: Pieces, i: int) -> list[int]:
    """A subword is its own one piece, and so keeps its row. So does a quoted label, whose ends are like any other's."""
    text = pieces.bytes_of(i)
    return [i] if is_quoted(text.decode(errors="replace")) else pieces.stripped(text) or [i]


def _hidden_states(model: Model, batches: Iterable[Mapping[str, Any]]) -> torch.Tensor | None:
    found: list[torch.Tensor] = []
    with evaluating(model):
        for batch in batches:
            if run := run_head(model, batch, N_POSITIONS):
                found.append(run.hidden.cpu())
            if sum(map(len, found)) >= N_POSITIONS:
                break
    return torch.cat(found) if found and all(each.isfinite().all() for each in found) else None
