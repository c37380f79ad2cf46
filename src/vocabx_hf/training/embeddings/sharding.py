"""Reach the embedding and the head where the optimizer and the loss need them, however they are sharded."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import local_part
from vocabx_hf.training import upstream


class Rows:
    """Rows of a plain parameter, or those that this process holds of one that FSDP2 has sharded."""

    def __init__(self, matrix: torch.Tensor, ids: torch.Tensor) -> None:
        self.stepped = matrix
        """The tensor that the optimizer holds."""
        held = torch.arange(len(matrix))
        if hasattr(matrix, "device_mesh"):
            from torch.distributed.tensor import distribute_tensor

            held = distribute_tensor(held, matrix.device_mesh, matrix.placements).to_local().cpu()
        self._at = torch.isin(held, ids).nonzero().flatten().to(local_part(matrix).device)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` is `stepped` or its gradient."""
        return local_part(tensor)[self._at]

    def write(self, tensor: torch.Tensor, rows: torch.Tensor) -> None:
        local_part(tensor)[self._at] = rows

    def group_in(self, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        return next((g for g in optimizer.param_groups if any(p is self.stepped for p in g["params"])), None)


class FlatRows(Rows):
    """Rows of a matrix that ZeRO has flattened into one tensor with others, and cut anywhere between the processes.

    This process holds `n_held` of the matrix's values, from its value `start` on, at `offset` in `flat`.
    """

    def __init__(
        self, matrix: torch.Tensor, ids: torch.Tensor, flat: Any, start: int, offset: int, n_held: int
    ) -> None:
        width = getattr(matrix, "ds_shape", matrix.shape)[1]
        values = ids[:, None] * width + torch.arange(width) - start
        self.stepped, self._device = flat, matrix.device
        self._is_held = (values >= 0) & (values < n_held)
        self._at = values[self._is_held] + offset

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every process must call this, and gets whole rows."""
        rows = torch.zeros(self._is_held.shape, device=self._device)
        rows[self._is_held] = tensor.data[self._at].to(rows)
        dist.all_reduce(rows)
        return rows

    def write(self, tensor: torch.Tensor, rows: torch.Tensor) -> None:
        tensor.data[self._at] = rows[self._is_held].to(tensor.device, tensor.dtype)


def find_rows(
    optimizer: torch.optim.Optimizer, matrix: torch.Tensor, ids: torch.Tensor
) -> tuple[Rows, dict[str, Any]] | None:
    """The rows and their parameter group, or None if the optimizer keeps the matrix in a way that is unknown here."""
    inner, marks = innermost(optimizer), ("partition_gradients", "sub_group_size")
    zero = next((each for each in _layers(optimizer) if any(hasattr(each, mark) for mark in marks)), None)
    if zero and hasattr(matrix, "ds_id"):
        part, offset, n_held = zero.grad_position[zero.get_param_id(matrix)]
        flat, start = zero.fp32_partitioned_groups_flat[part], dist.get_rank(zero.dp_process_group) * n_held
        return FlatRows(matrix, ids, flat, start, offset, n_held), inner.param_groups[zero.sub_group_to_group_id[part]]
    if zero and upstream.is_in_fragments(matrix):
        part = next(i for i, group in enumerate(zero.bit16_groups) if any(p is matrix for p in group))
        held, span = upstream.zero_fragment(matrix), (0, 0, 0)
        if held is not None:
            span = (held.lp_fragment_address.start, held.hp_fragment_address.start, held.lp_fragment_address.numel)
        return FlatRows(matrix, ids, zero.single_partition_of_fp32_groups[part], *span), inner.param_groups[part]
    if any(getattr(placement, "dim", 0) for placement in getattr(matrix, "placements", ())):
        return None  # Tensor parallelism has cut each row.
    rows = Rows(matrix, ids)
    group = rows.group_in(inner)
    return (rows, group) if group else None


def innermost(optimizer: torch.optim.Optimizer) -> Any:
    """The torch optimizer inside those of Accelerate and DeepSpeed."""
    return _layers(optimizer)[-1]


def _layers(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [optimizer, *_layers(optimizer.optimizer)] if hasattr(optimizer, "optimizer") else [optimizer]


class GatherHead(TrainerCallback):
    """TRL's loss reads the head's weights without calling the head, so FSDP2 and ZeRO-3 must be told to gather them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._hooks: list[Any] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        parameters = list(head.parameters()) if head else []
        # Under PEFT, FSDP2 makes the head a unit of its own. TRL would gather it by itself, and the processes'
        # gradients would never be averaged.
        if hasattr(head, "unshard") and any(weights.requires_grad for weights in parameters):
            self._hooks.append(embedding.register_forward_hook(lambda *_: head.unshard()))
        # ZeRO-3 finds out who reads the weights, but not once the head has been called, as the probe does.
        for weights in parameters:
            if hasattr(weights, "ds_id"):
                from deepspeed import zero

                zero.register_external_parameter(self._model, weights)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
