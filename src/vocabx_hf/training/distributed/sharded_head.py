"""TRL's loss reads the head's weights without calling the head, so FSDP2 and ZeRO-3 must be told to gather them."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from vocabx_hf.hints import Model


class GatherHead(TrainerCallback):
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
