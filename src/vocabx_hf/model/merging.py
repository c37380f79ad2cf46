"""Read a model's weights as plain tensors, one at a time: gathered, dequantised, and with any adapter merged."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft import inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight, gather_params_ctx
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import is_packed
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.upstream import LOADING_SETTINGS, WRAPPED_MODULE_NAMES

Tensors = Iterator[tuple[str, torch.Tensor]]


def check_mergeable(model: Model) -> None:
    root = unwrapped(model)
    if model is not root and model.active_peft_config.is_prompt_learning:
        raise VocabXError("A learnt prompt cannot be merged into a model's weights. Use LoRA, or train in full.")
    method = getattr(root, "quantization_method", None) if getattr(root, "is_quantized", False) else None
    if method not in (None, "bitsandbytes"):
        raise VocabXError(
            f"Weights quantised with {getattr(method, 'value', method)} cannot be merged and exported. Load the "
            "original model, with a BitsAndBytesConfig if memory is short."
        )


def empty_twin(model: Model) -> Any:
    """A model of the same class and config that holds no memory, and is neither quantised nor sharded."""
    root = unwrapped(model)
    config = copy.deepcopy(root.config)
    for each in (config, config.get_text_config()):
        for name in LOADING_SETTINGS:
            vars(each).pop(name, None)
    own_class = next(kind for kind in type(root).__mro__ if not kind.__name__.startswith("FSDP"))
    with torch.device("meta"):
        twin = own_class(config)
    twin.generation_config = copy.deepcopy(getattr(root, "generation_config", None))
    return twin


def plain_tensors(model: Model) -> Tensors:
    """What `state_dict` would hold after merging, on the CPU, with a tied matrix once. The model is not changed."""
    root, twin = unwrapped(model), empty_twin(model)
    wanted = set(twin.state_dict())
    for name in model.active_adapters if model is not root else ():
        config = copy.deepcopy(model.peft_config[name])
        for setting, plain in (("trainable_token_indices", None), ("init_lora_weights", True)):
            if hasattr(config, setting):
                setattr(config, setting, plain)
        inject_adapter_in_model(config, twin, name, low_cpu_mem_usage=True)
    head = root.get_output_embeddings()
    is_tied = head is not None and _matrix(head) is _matrix(root.get_input_embeddings())
    repeated = {f"{name}.weight" for name, module in root.named_modules() if is_tied and module is head}
    for name, tensor in _read(root, "", twin):
        if name in wanted - repeated:
            yield name, tensor


def _matrix(module: torch.nn.Module) -> Any:
    return (module.original_module if isinstance(module, TrainableTokensWrapper) else module).weight


def _read(module: torch.nn.Module, prefix: str, twin: Any) -> Tensors:
    """`twin` has float layers with empty adapters, in which PEFT does the merging."""
    if isinstance(module, TrainableTokensWrapper):
        layer, tensors = module.token_adapter, dict(_as_stored(module.original_module))
        for name in set(layer.active_adapters) & set(layer.trainable_tokens_delta):
            ids, rows = torch.tensor(layer.token_indices[name]), gathered(layer.trainable_tokens_delta[name])
            tensors["weight"] = tensors["weight"].index_copy(0, ids, rows.to(tensors["weight"].dtype))
        yield from ((prefix + name, tensor) for name, tensor in tensors.items())
    elif isinstance(module, ModulesToSaveWrapper):
        copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
        yield from _read(copies[0] if copies else module.original_module, prefix, twin)
    elif isinstance(module, BaseTunerLayer) and module.merged:
        yield from _read(module.get_base_layer(), prefix, twin)
    elif isinstance(module, BaseTunerLayer):
        yield from _merged(module, twin.get_submodule(prefix[:-1]), prefix)
    else:
        yield from ((prefix + name, tensor) for name, tensor in _as_stored(module))
        for name, child in module.named_children():
            yield from _read(child, prefix if name in WRAPPED_MODULE_NAMES else f"{prefix}{name}.", twin)


def _merged(layer: Any, blank: Any, prefix: str) -> Tensors:
    stored = {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in layer.named_modules()
        for name, tensor in _as_stored(module)
    }
    dtype = next(tensor.dtype for name, tensor in stored.items() if name.startswith("base_layer."))
    blank = copy.deepcopy(blank)
    blank.set_adapter(layer.active_adapters)
    copies = {name: stored[name].to(torch.float32, copy=True) for name in blank.state_dict()}
    blank.load_state_dict(copies, assign=True)
    if hasattr(blank, "scaling"):
        blank.scaling = layer.scaling
    if hasattr(blank, "unload_and_optionally_merge_module"):
        plain = blank.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        blank.merge()
        plain = blank.get_base_layer()
    yield from ((prefix + name, tensor.to(dtype)) for name, tensor in plain.state_dict().items())


def _as_stored(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's own parameters and buffers."""
    with align_module_device(module):  # For weights that were offloaded.
        return [
            (
                name,
                gathered(
                    dequantize_bnb_weight(tensor, getattr(module, "state", None)) if is_packed(tensor) else tensor
                ),
            )
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        ]


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor, whole and on the CPU. If it is sharded, every process must call this."""
    if hasattr(tensor, "ds_id"):
        with gather_params_ctx(tensor, modifier_rank=None):
            return tensor.detach().to("cpu", copy=True)
    return (tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()).cpu()
