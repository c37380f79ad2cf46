"""Make the new embeddings train under PEFT, and no more of their matrices than that.

The trainer gets a PEFT config that says nothing of the embedding or the head. They are seen to afterwards, here: the
new tokens become PEFT's trainable tokens, and a matrix that is to train in full is left unwrapped, so that a tie holds.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper, set_additional_trainable_modules
from safetensors import safe_open
from transformers import TrainerCallback

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, FastTokenizer, Model
from vocabx_hf.model.hardware import has_shards
from vocabx_hf.model.remap import new_ids, swap_metadata, unwrapped
from vocabx_hf.model.seal import accept_seal
from vocabx_hf.report.digests import embedding_digests
from vocabx_hf.tokenizer.manifest import AT_SWAP_KEY
from vocabx_hf.training.embeddings.sharding import Rows
from vocabx_hf.training.processes import say


@dataclass
class EmbeddingRequest:
    """What a script asks to train, besides the new tokens. All are keyed by the path of the embedding or the head."""

    whole: set[str] = field(default_factory=set)
    tokens: dict[str, list[str]] = field(default_factory=dict)
    masked: dict[str, list[int]] = field(default_factory=dict)
    """Filled for a matrix that is left whole against the script's wish: the only ids that `GradientMask` lets move."""


def embedding_modules(model: Model) -> dict[str, Any]:
    """The embedding and then the head, by path."""
    root = unwrapped(model)
    paths = {module: path for path, module in root.named_modules()}
    return {paths[module]: module for module in (root.get_input_embeddings(), root.get_output_embeddings()) if module}


def split_config(peft_config: Any, model: Model, tokenizer: FastTokenizer) -> tuple[Any, EmbeddingRequest]:
    """A copy of `peft_config` that wraps neither the embedding nor the head, and what it asked for those."""
    config, request, paths = copy.deepcopy(peft_config), EmbeddingRequest(), list(embedding_modules(model))

    def named(name: str) -> set[str]:
        return {path for path in paths if f".{path}".endswith(f".{name}")}

    for setting in ("modules_to_save", "target_modules"):
        names = getattr(config, setting, None)
        if names and not isinstance(names, str):
            others = type(names)(name for name in names if not named(name))
            if setting == "target_modules" and len(others) < len(names):
                _explain_no_adapter(others)
            else:
                request.whole.update(*map(named, names))
            setattr(config, setting, others or None)
    if indices := getattr(config, "trainable_token_indices", None):
        indices = indices if isinstance(indices, Mapping) else {paths[0]: indices}
        for name, ids in indices.items():
            request.tokens |= dict.fromkeys(named(name), tokenizer.convert_ids_to_tokens(list(ids)))
        config.trainable_token_indices = {name: ids for name, ids in indices.items() if not named(name)} or None
    if hasattr(config, "ensure_weight_tying"):
        config.ensure_weight_tying = False
    return config, request


def _explain_no_adapter(other_targets: Collection[str]) -> None:
    if not other_targets:
        raise VocabXError(
            "target_modules names only the embedding or the head, which TRL's loss cannot read through an adapter. "
            "Name other layers, such as 'all-linear'; and to train those matrices in full, put them in modules_to_save."
        )
    say(
        "the embedding and the head get no adapter, which TRL's loss could not read. Their rows for the new tokens "
        "train. To train them in full, put them in modules_to_save."
    )


def request_of_wrapped(model: Model) -> EmbeddingRequest:
    """A PEFT model's matrices train in full if the script unfroze them, or if its adapter was loaded into them."""
    plain = {path: module for path, module in embedding_modules(model).items() if not _is_wrapped(module)}
    at_swap = swap_metadata(unwrapped(model).config).get(AT_SWAP_KEY)
    can_tell = new_ids(model) and len(plain) == 2 and not has_shards(model)
    if can_tell and (not at_swap or embedding_digests(unwrapped(model), at_swap["spans"])["new"] != at_swap["new"]):
        return EmbeddingRequest(set(plain))
    return EmbeddingRequest({path for path, module in plain.items() if module.weight.requires_grad})


def train_embeddings(trainer: AnyTrainer, tokenizer: FastTokenizer, request: EmbeddingRequest) -> None:
    model, root, vocab = trainer.model, unwrapped(trainer.model), tokenizer.get_vocab()
    modules, new = embedding_modules(model), new_ids(model)
    ids = {
        path: {*new, *(vocab[token] for token in request.tokens.get(path, ()) if token in vocab)} for path in modules
    }
    whole, plain = set(request.whole), [path for path, module in modules.items() if not _is_wrapped(module)]
    is_tied = len({id(original(module).weight) for module in modules.values()}) < len(modules)
    if is_tied:
        whole, ids = set(plain) if whole else set(), {next(iter(modules)): set().union(*ids.values())}
    indices = {path: sorted(each) for path, each in ids.items() if each and path in set(plain) - whole}
    request.masked = {}
    if indices and (cause := _why_whole(trainer, is_tied)):
        say(f"the optimizer holds the whole embedding and head, though only the new tokens' rows move, since {cause}.")
        whole, request.masked, indices = whole | set(plain if is_tied else indices), indices, {}
    for path in whole & set(plain):
        modules[path].requires_grad_(True)
    if whole and trainer.args.fp16 and trainer.args.deepspeed_plugin is None:
        _keep_in_float32([modules[path] for path in modules if path in whole & set(plain)], root.dtype)
    if indices:
        config = model.active_peft_config
        asked = SimpleNamespace(trainable_token_indices=indices, inference_mode=False)
        set_additional_trainable_modules(root, asked, root.config.to_dict(), model.active_adapter)
        config.trainable_token_indices = {**(config.trainable_token_indices or {}), **indices}
    for module in embedding_modules(model).values():
        if isinstance(module, TrainableTokensWrapper):
            _finish_wrapper(module, model.active_adapter, new)
    accept_seal(original(root.get_input_embeddings()), swap_metadata(root.config)["fingerprint"])


class GradientMask(TrainerCallback):
    """Zeroes the gradient of all but `request.masked` as it is computed, so that the rest counts in no clipping."""

    def __init__(self, model: Model, request: EmbeddingRequest) -> None:
        self._model, self._request = model, request
        self._hooks: list[Any] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()
        for path, ids in self._request.masked.items():
            matrix = embedding_modules(self._model)[path].weight
            if hasattr(matrix, "device_mesh"):  # FSDP2 computes the gradient on a gathered copy, which has no hooks.
                hook = matrix.register_post_accumulate_grad_hook(partial(_mask_shard, Rows(matrix, torch.tensor(ids))))
            else:
                hook = matrix.register_hook(partial(_masked, ids))
            self._hooks.append(hook)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _masked(ids: list[int], gradient: torch.Tensor) -> torch.Tensor:
    masked = torch.zeros_like(gradient)
    masked[ids] = gradient[ids]
    return masked


def _mask_shard(rows: Rows, matrix: torch.Tensor) -> None:
    kept = rows.read(matrix.grad)
    matrix.grad.zero_()
    rows.write(matrix.grad, kept)


@contextmanager
def rewrapping(trainer: AnyTrainer, tokenizer: FastTokenizer, request: EmbeddingRequest) -> Iterator[None]:
    """Within the block, an adapter's embedding and head are unwrapped and frozen, so that their rows may change."""
    model = trainer.model
    if model is unwrapped(model):
        yield
        return
    for path, module in embedding_modules(model).items():
        if isinstance(module, TrainableTokensWrapper):
            parent, _, name = path.rpartition(".")
            setattr(unwrapped(model).get_submodule(parent), name, module.original_module)
            model.active_peft_config.trainable_token_indices = None
        original(module).requires_grad_(False)
    yield
    train_embeddings(trainer, tokenizer, request)


def has_wrapped_embeddings(model: Model) -> bool:
    return any(map(_is_wrapped, embedding_modules(model).values()))


def whole_matrices(model: Model) -> set[str]:
    """The paths of those that are unwrapped and train."""
    modules = embedding_modules(model).items()
    return {path for path, module in modules if not _is_wrapped(module) and module.weight.requires_grad}


def whole_matrices_in(checkpoint: Path, model: Model) -> set[str]:
    """The paths of those that a checkpoint trained in full, as all of format 1 did."""
    file = checkpoint / "adapter_model.safetensors"
    if not file.is_file():
        return set()
    with safe_open(file, "pt") as stored:
        names = set(stored.keys())
    return {path for path in embedding_modules(model) if f"base_model.model.{path}.weight" in names}


def new_embeddings(module: torch.nn.Module, ids: list[int]) -> tuple[torch.nn.Parameter, torch.Tensor]:
    """The parameter in which the embeddings of `ids` train, and their rows in it."""
    if not isinstance(module, TrainableTokensWrapper):
        return module.weight, torch.tensor(ids)
    layer = module.token_adapter
    name = next(name for name in layer.active_adapters if name in layer.token_indices)
    rows = {i: row for row, i in enumerate(layer.token_indices[name])}
    return layer.trainable_tokens_delta[name], torch.tensor([rows[i] for i in ids])


def _why_whole(trainer: AnyTrainer, is_tied: bool) -> str | None:
    root = unwrapped(trainer.model)
    embedding = original(root.get_input_embeddings())
    is_plain = type(embedding).forward is torch.nn.Embedding.forward or hasattr(embedding, "embed_scale")
    causes = {
        "this PEFT method has no trainable tokens": not hasattr(
            trainer.model.active_peft_config, "trainable_token_indices"
        ),
        "the optimizer was made before them": trainer.optimizer is not None,
        "PEFT's trainable tokens do not suit this model's embedding": not is_plain
        or is_tied != bool(getattr(root.config, "tie_word_embeddings", False)),
        "TRL's head cannot gather trainable tokens under ZeRO-3": getattr(
            trainer.args.deepspeed_plugin, "zero_stage", 0
        )
        == 3,
        "TRL's head cannot gather trainable tokens under FSDP": trainer.is_fsdp_enabled,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _keep_in_float32(modules: list[Any], dtype: torch.dtype) -> None:
    """The gradient scaler refuses float16 parameters. The layers in between still get their own `dtype`."""
    for module in modules:
        module.float()
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(lambda _, __, output: output.to(dtype))
        else:
            module.register_forward_pre_hook(lambda _, given: (given[0].float(),))


def _finish_wrapper(wrapper: Any, adapter: str, new: list[int]) -> None:
    layer = wrapper.token_adapter
    if not set(new) <= set(layer.token_indices.get(adapter, ())):
        raise VocabXError(
            "The model's trainable_token_indices leave out new tokens, whose embeddings would never train. Pass the "
            "plain model, and give the trainer its LoRA settings as peft_config=."
        )
    vars(wrapper)["bias"] = getattr(wrapper.original_module, "bias", None)  # TRL's fused head reads it.
    for rows in layer.trainable_tokens_delta.values():
        rows.data = rows.data.float()


def _is_wrapped(module: torch.nn.Module) -> bool:
    return isinstance(module, (ModulesToSaveWrapper, TrainableTokensWrapper))


def original(module: torch.nn.Module) -> Any:
    return module.original_module if _is_wrapped(module) else module
