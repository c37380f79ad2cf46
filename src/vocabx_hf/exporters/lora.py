"""An adapter as plain LoRA, for servers that hold several adapters on one swapped base.

They do not read PEFT's trainable tokens. A change to n rows of a matrix is an update of rank n, so nothing is lost.
"""

import math
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from peft.utils.other import TrainableTokensWrapper
from safetensors.torch import load_file, save_file

from vocabx_hf.errors import VocabXError
from vocabx_hf.exporters import ExportRequest, base_of, check_fits
from vocabx_hf.folders.writing import staged_output
from vocabx_hf.model.loading import load_model
from vocabx_hf.model.remap import swap_metadata
from vocabx_hf.model.seal import accept_seal
from vocabx_hf.progress import warn
from vocabx_hf.training.embeddings.lora import embedding_modules, whole_matrices_in

_WEIGHTS = "adapter_model.safetensors"
# The values that vLLM's --max-lora-rank takes.
_SERVED_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MERGE = "Serve it merged, with --format merged."


def export(request: ExportRequest) -> None:
    base = base_of(request)
    folder = str(request.folder)
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig):
        raise VocabXError(f"{folder} is not a LoRA adapter. {_MERGE}")
    model = load_model(base, "auto")
    swapped = swap_metadata(model.config)
    if not swapped:
        raise VocabXError(
            f"{base} has the original vocabulary, so no server could put this adapter on it. Swap it with `vocabx "
            f"adapt --model {base} --data DATA --vocabulary {folder} --epochs 0 -o SWAPPED`, and pass --base SWAPPED."
        )
    check_fits(folder, base, swapped["fingerprint"])
    if whole_matrices_in(request.folder, model):
        raise VocabXError(f"This adapter trained the whole embedding or head, which LoRA cannot hold. {_MERGE}")
    accept_seal(model.get_input_embeddings(), swapped["fingerprint"])

    stored = load_file(request.folder / _WEIGHTS)
    tensors = {name: tensor for name, tensor in stored.items() if ".token_adapter." not in name}
    for number, (path, module) in enumerate(embedding_modules(PeftModel.from_pretrained(model, folder)).items()):
        if isinstance(module, TrainableTokensWrapper):
            tensors |= _as_lora(path, module, config, is_head=number == 1)
    rank = max([config.r, *config.rank_pattern.values()])
    if rank > _SERVED_RANKS[-1]:
        raise VocabXError(f"This needs a rank of {rank}, and vLLM serves up to {_SERVED_RANKS[-1]}. {_MERGE}")

    config.trainable_token_indices = None
    config.base_model_name_or_path = base
    config.target_modules = {name.rpartition(".lora_")[0].removeprefix("base_model.model.") for name in tensors}
    with staged_output(request.output, request.overwrite) as draft:
        config.save_pretrained(str(draft))
        save_file(tensors, draft / _WEIGHTS, {"format": "pt"})
    warn(f"serve it on {base}, with --enable-lora --max-lora-rank {min(n for n in _SERVED_RANKS if n >= rank)}.")


def _as_lora(path: str, module: Any, config: LoraConfig, is_head: bool) -> dict[str, torch.Tensor]:
    """One factor picks each trained row, and the other holds its change. `config` gets their rank."""
    layer = module.token_adapter
    matrix = module.original_module.weight
    ids = torch.tensor(layer.token_indices["default"])
    picks = torch.nn.functional.one_hot(ids, len(matrix)).float()
    changes = (layer.trainable_tokens_delta["default"] - matrix[ids].float()).detach()

    # The scale stays that of the other layers, so it is right too in a server that reads one scale for all.
    divisor = math.sqrt if config.use_rslora else float
    scale = config.lora_alpha / divisor(config.r)
    config.rank_pattern[path] = len(ids)
    config.alpha_pattern[path] = scale * divisor(len(ids))
    changes = changes / scale

    if is_head:
        factors = {"lora_A.weight": changes, "lora_B.weight": picks.T}
    else:
        factors = {"lora_embedding_A": picks, "lora_embedding_B": changes.T}
    return {f"base_model.model.{path}.{name}": factor.contiguous() for name, factor in factors.items()}
