"""Change some rows of a model's head, wherever they are kept: in the matrix, in an adapter, or in shards."""

from __future__ import annotations

from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from vocabx_hf.model.hardware import local_part
from vocabx_hf.model.remap import unwrapped


def head_trains(model: Any) -> bool:
    """Under LoRA on a model that is trained already it does not, and the adapter could hold no change to it."""
    return any(weights.requires_grad for weights in unwrapped(model).get_output_embeddings().parameters())


@torch.no_grad()
def add_to_head(model: Any, ids: torch.Tensor, changes: torch.Tensor) -> None:
    """`changes` has a row for each id. If the model is sharded, every process must call this, with the same."""
    root = unwrapped(model)
    for module in root.modules():
        if hasattr(module, "reshard"):  # After a forward pass, FSDP2 may show a gathered copy of the weights.
            module.reshard()

    head = root.get_output_embeddings()
    if isinstance(head, ModulesToSaveWrapper):
        head = head.modules_to_save[head.active_adapters[0]]
    if isinstance(head, TrainableTokensWrapper):
        layer = head.token_adapter
        name = layer.active_adapters[0]
        _add(layer.trainable_tokens_delta[name], torch.tensor(layer.token_indices[name]), ids, changes)
    else:
        _add(head.weight, torch.arange(getattr(head.weight, "ds_shape", head.weight.shape)[0]), ids, changes)


def _add(matrix: Any, row_ids: torch.Tensor, ids: torch.Tensor, changes: torch.Tensor) -> None:
    """`row_ids` says which token each row of `matrix` is for."""
    if hasattr(matrix, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        row_ids = distribute_tensor(row_ids, matrix.device_mesh, matrix.placements).to_local().cpu()
    rows = torch.isin(row_ids, ids).nonzero()[:, 0]
    held = changes[torch.searchsorted(ids, row_ids[rows])]
    with gather_params_ctx(matrix):
        data = matrix.data if hasattr(matrix, "ds_id") else local_part(matrix)
        rows = rows.to(data.device)
        data[rows] = (data[rows].float() + held.to(data.device)).to(data.dtype)
