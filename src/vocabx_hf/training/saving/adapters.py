"""Save an adapter with all that it takes to merge it later."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from peft.utils.other import TrainableTokensWrapper
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from vocabx_hf.folders import has_weights
from vocabx_hf.folders.writing import atomic_file
from vocabx_hf.hints import Model
from vocabx_hf.model.loading import revision_of
from vocabx_hf.model.remap import swap_metadata, unwrapped
from vocabx_hf.model.seal import fingerprint_tensor
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.tokenizer.manifest import ANY_SPLIT_KEY, MANIFEST_KEY
from vocabx_hf.training.embeddings.lora import embedding_modules, whole_matrices
from vocabx_hf.training.processes import say
from vocabx_hf.training.swap import Swap

_WEIGHTS = "adapter_model.safetensors"


class AdapterSaver:
    """Stands in for a PEFT model's `save_pretrained`."""

    def __init__(self, model: Model, swap: Swap) -> None:
        self._model, self._tokenizer, self._swap = model, swap.tokenizer, swap

    def __call__(self, save_directory: Any, *arguments: Any, **keywords: Any) -> None:
        model, folder = self._model, Path(save_directory)
        if has_weights(folder):
            folder /= "adapter"
            say(f"the adapter goes to {folder}: beside the merged weights, loaders would apply it twice.")
        keywords["save_embedding_layers"] = bool(whole_matrices(model)) or keywords.get("save_embedding_layers") is True
        type(model).save_pretrained(model, str(folder), *arguments, **keywords)
        path = folder / ("" if model.active_adapter == "default" else model.active_adapter) / _WEIGHTS
        if not (keywords.get("is_main_process", True) and path.exists()):
            return
        metadata = {"format": "pt", MANIFEST_KEY: json.dumps(self._loading())}
        with atomic_file(path) as draft:
            save_file(self._for_the_base() | load_file(path), draft, metadata)
        if not folder.name.startswith("checkpoint-"):
            self._tokenizer.save_pretrained(folder)
            if self._swap.seen:
                self._swap.seen.save(folder)
            if self._swap.report:
                write_report(self._swap.report, folder)

    def _loading(self) -> dict[str, Any]:
        config = unwrapped(self._model).config
        quantisation: Any = getattr(config, "quantization_config", None)
        return {
            ANY_SPLIT_KEY: swap_metadata(config).get(ANY_SPLIT_KEY, False),
            "revision": revision_of(self._model),
            "quantization_config": quantisation.to_dict() if hasattr(quantisation, "to_dict") else quantisation,
        }

    def _for_the_base(self) -> dict[str, Any]:
        """If the base that the adapter names has the old vocabulary: a seal, and the head's bias as it was swapped."""
        root, tensors = unwrapped(self._model), {}
        for i, (path, module) in enumerate(embedding_modules(root).items()):
            if isinstance(module, TrainableTokensWrapper) and getattr(root, "vocabx_swapped_here", False):
                prefix = f"base_model.model.{path}.token_adapter.base_layer"
                if i == 0:
                    tensors[f"{prefix}.weight"] = fingerprint_tensor(swap_metadata(root.config)["fingerprint"])
                elif module.bias is not None:
                    tensors[f"{prefix}.bias"] = module.bias.detach().cpu()
        return tensors


def loading_of(folder: Path) -> dict[str, Any]:
    """The revision and the quantisation of the base that an adapter was trained on, if it recorded them."""
    if not (folder / _WEIGHTS).is_file():
        return {}
    with safe_open(folder / _WEIGHTS, "pt") as stored:
        return json.loads((stored.metadata() or {}).get(MANIFEST_KEY, "{}"))
