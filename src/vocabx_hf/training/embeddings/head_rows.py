"""Change some rows of a model's head, wherever they are kept: in the matrix, in an adapter, or in shards."""

from __future__ import annotations

from functools import partial

import torch
from peft.utils.integrations import gather_params_ctx
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import local_part
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.training.embeddings.lora import original

# A tied row is its token's input too. A change of this share of its length turns it by at most 15 degrees.
_MAX_TIED_CHANGE = 0.25


def head_trains(model: Model) -> bool:
    """Under LoRA on a model that is trained already it does not, and the adapter could hold no change to it."""
    return any(weights.requires_grad for weights in unwrapped(model).get_output_embeddings().parameters())


def head_is_tied(model: Model) -> bool:
    root = unwrapped(model)
    return original(root.get_output_embeddings()).weight is original(root.get_input_embeddings()).weight


@torch.no_grad()
def add_to_head(model: Model, ids: torch.Tensor, changes: torch.Tensor) -> None:
    """`changes` has a row for each id. If the model is sharded, every process must call this, with the same."""
    root = unwrapped(model)
    for module in root.modules():
        if hasattr(module, "reshard"):  # After a forward pass, FSDP2 may show a gathered copy of the weights.
            module.reshard()

    head = root.get_output_embeddings()
    add = partial(_add, ids=ids, changes=changes, is_tied=head_is_tied(model))
    if isinstance(head, ModulesToSaveWrapper):
        head = head.modules_to_save[head.active_adapters[0]]
    if isinstance(head, TrainableTokensWrapper):
        layer = head.token_adapter
        name = layer.active_adapters[0]
        add(layer.trainable_tokens_delta[name], torch.tensor(layer.token_indices[name]))
    else:
        add(head.weight, torch.arange(getattr(head.weight, "ds_shape", head.weight.shape)[0]))


def _add(matrix: torch.Tensor, row_ids: torch.Tensor, ids: torch.Tensor, changes: torch.Tensor, is_tied: bool) -> None:
    """`row_ids` says which token each row of `matrix` is for."""
    if hasattr(matrix, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        row_ids = distribute_tensor(row_ids, matrix.device_mesh, matrix.placements).to_local().cpu()
    rows = torch.isin(row_ids, ids).nonzero()[:, 0]
    held = changes[torch.searchsorted(ids, row_ids[rows])]
    with gather_params_ctx(matrix):
        data = matrix.data if hasattr(matrix, "ds_id") else local_part(matrix)
        rows = rows.to(data.device)
        before, held = data[rows].float(), held.to(data.device)
        if is_tied:
            most = _MAX_TIED_CHANGE * before.norm(dim=1, keepdim=True)
            held = held * (most / held.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)
        data[rows] = (before + held).to(data.dtype)
