"""`resize_and_remap_embeddings`: move a model from its base vocabulary to a new one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from tokenizers import Tokenizer

from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import UNTRAINED_KEY
from vocabx_hf.hints import FastTokenizer, Model
from vocabx_hf.model.embedding_init import (
    compose,
    evenly,
    replace_data,
    toward_both_ends,
    toward_first,
    toward_last,
    without_wrapping,
)
from vocabx_hf.model.hardware import is_packed
from vocabx_hf.model.ids import Edit, Translator, apply_edits
from vocabx_hf.model.seal import accept_seal
from vocabx_hf.registry import CONTROL, METHODS
from vocabx_hf.report import FORMAT_VERSION
from vocabx_hf.report.digests import embedding_digests
from vocabx_hf.tokenizer.adapted import replace_in_place
from vocabx_hf.tokenizer.byte_level import base_ids_of_all
from vocabx_hf.tokenizer.loading import WORD_RULES, backend_of, config_ids, load_tokenizer
from vocabx_hf.tokenizer.manifest import (
    ANY_SPLIT_KEY,
    AT_SWAP_KEY,
    MANIFEST_KEY,
    RESTING_KEY,
    extends,
    fingerprint,
    is_adapted,
    manifest_of,
)

_SIZE_NAMES = ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input")
# Settings by which a model computes with ids, and so depends on their values.
_ID_ARITHMETIC = ("vocab_offset", "hidden_size_per_layer_input", "ngram_vocab_size_base")
_MAX_PADDING_ROWS = 2048


def resize_and_remap_embeddings(model: Model, base_tokenizer: FastTokenizer, new_tokenizer: FastTokenizer) -> Model:
    """Give `model` the vocabulary of `new_tokenizer`, in place, and return it.

    Kept tokens keep their embeddings bit for bit, and a new token's are composed from those of its base tokens.
    Every id in the model's configs goes on naming the same token. If this raises, the model is unchanged.

    Args:
        model: A transformers model, or a PEFT model around one.
        base_tokenizer: The tokenizer that the model was trained with. If that is an adapted one, `new_tokenizer` must
            have grown from it.
        new_tokenizer: One that vocabx built on that base. If `AutoTokenizer` loaded it, it is changed so that
            `save_pretrained` writes files that stock loaders read correctly.
    """
    root = unwrapped(model)
    new_tokenizer = new_tokenizer if isinstance(new_tokenizer, Tokenizer) else load_tokenizer(new_tokenizer)
    base, new = backend_of(base_tokenizer), backend_of(new_tokenizer)
    earlier = swap_metadata(root.config)
    manifest, base_manifest = manifest_of(new_tokenizer), manifest_of(base_tokenizer)
    is_own_tokenizer = earlier.get("fingerprint") == base_manifest.get("fingerprint")
    grows = is_adapted(base_tokenizer) and is_own_tokenizer and extends(new, base)
    if earlier and not grows and (is_adapted(base_tokenizer) or not is_own_tokenizer):
        raise VocabXError("This model's vocabulary has been swapped already. Load the base model again to start over.")
    if is_adapted(base_tokenizer) and not grows:
        raise VocabXError("base_tokenizer is an adapted one. The order is (model, base_tokenizer, new_tokenizer).")
    check_remappable(root, base)

    n_parameters = _n_parameters(root)
    untrained = {}
    method = manifest.get("method")
    if method != CONTROL:
        # Tokens that have been at rest must be learnt again.
        to_learn = {*base_manifest.get(RESTING_KEY, ()), *map(base.id_to_token, new_ids(root))}
        untrained = _swap(root, base, new, to_learn, plain_mean=method in METHODS and METHODS[method].plain_mean)
    if grows:
        root.vocabx_undo = [*getattr(root, "vocabx_undo", ()), (root.config, MANIFEST_KEY, earlier)]

    configs = {"config": root.config.to_dict(), "generation_config": _generation_config(root)}
    setattr(root.config, MANIFEST_KEY, {
        "format_version": FORMAT_VERSION,
        "fingerprint": manifest.get("fingerprint") or fingerprint(new, new.get_vocab_size()),
        "tokens": {name: [new.id_to_token(i) for i in ids] for name, ids in config_ids(configs)},
        **untrained,
    })  # fmt: skip
    if grows and ANY_SPLIT_KEY in earlier:
        swap_metadata(root.config)[ANY_SPLIT_KEY] = earlier[ANY_SPLIT_KEY]
    if spans := untrained.get(UNTRAINED_KEY, {}).get("spans"):
        swap_metadata(root.config)[AT_SWAP_KEY] = {"spans": spans, **embedding_digests(root, spans)}
    accept_seal(root.get_input_embeddings(), swap_metadata(root.config)["fingerprint"])
    root.vocabx_swapped_here = method != CONTROL
    if manifest:
        # How the tokenizer must be saved depends on the model that it is saved beside.
        manifest["model_type"] = root.config.model_type
        replace_in_place(new_tokenizer, new_tokenizer)
        report = new_tokenizer.vocabx_report
        if report and not grows and RESTING_KEY not in base_manifest:  # Or `before` is not the base's.
            report.parameters = {
                "basis": "measured", "data": "the model's weights", "before": n_parameters, "after": _n_parameters(root)
            }  # fmt: skip
    return model


def unwrapped(model: Model) -> Model:
    """The transformers model inside a PEFT model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def context_length(model: Model) -> int | None:
    """The most tokens that a model reads, if its config says."""
    return getattr(unwrapped(model).config.get_text_config(), "max_position_embeddings", None)


def swap_metadata(config: Any) -> dict[str, Any]:
    """What a swap wrote into a model's config; empty if there has been none."""
    return getattr(config, MANIFEST_KEY, None) or {}


def new_ids(model: Model) -> list[int]:
    """The ids whose embeddings the swap made, until they have been trained."""
    untrained = swap_metadata(unwrapped(model).config).get(UNTRAINED_KEY, {})
    return [i for span in untrained.get("spans", ()) for i in range(*span)]


def embedding_parameters(model: Model) -> list[torch.nn.Parameter]:
    """The input matrix, and the head's weight and bias, each once."""
    head = model.get_output_embeddings()
    found = (model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None))
    return list({id(parameter): parameter for parameter in found if parameter is not None}.values())


def check_remappable(model: Model, base: Tokenizer) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or not isinstance(head, (torch.nn.Linear, type(None))):
        raise VocabXError(
            "The model's embedding or head is wrapped by an adapter or quantised, so it cannot be moved. "
            "Pass the plain model, and give the trainer any LoRA settings as peft_config=."
        )
    matrices = embedding_parameters(model)
    if any(is_packed(matrix) or not matrix.is_floating_point() for matrix in matrices):
        raise VocabXError("The model's embedding or head is quantised. Add lm_head to llm_int8_skip_modules.")
    if any(matrix.is_meta or hasattr(matrix, "ds_id") or hasattr(matrix, "device_mesh") for matrix in matrices):
        raise VocabXError(
            "The model's embeddings are offloaded, or were sharded as it loaded. Swap the vocabulary first, with "
            "`vocabx adapt --model MODEL --data DATA --epochs 0 -o DIR`, and train from DIR with the same callback."
        )

    vocab_size, n_tokens = len(embedding.weight), base.get_vocab_size()
    if not base.get_vocab_size(with_added_tokens=False) <= vocab_size <= n_tokens + _MAX_PADDING_ROWS:
        raise VocabXError(
            f"The model has {vocab_size:,} embeddings and the base tokenizer {n_tokens:,} tokens, so they do not "
            "belong together. Pass the tokenizer that the model was trained with."
        )
    ours = {id(matrix) for matrix in matrices}
    text_config = model.config.get_text_config()
    widths = {
        getattr(text_config, name, None)
        for name in ("hidden_size", "intermediate_size", "max_position_embeddings", "n_positions")
    }
    others = [
        name
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if id(tensor) not in ours and not is_packed(tensor) and ({vocab_size, n_tokens} - widths) & set(tensor.shape)
    ]
    others += [name for name in _ID_ARITHMETIC if getattr(text_config, name, None)]
    if others:
        raise VocabXError(
            f"This {model.config.model_type} model has another token-indexed table, {others[0]}, which vocabx "
            "cannot remap. Use a model whose only such tables are its embedding and its head."
        )


def _swap(model: Model, base: Tokenizer, new: Tokenizer, to_learn: set[Any], plain_mean: bool) -> dict[str, Any]:
    """Returns what the model's metadata must say of the new embeddings. Those of `to_learn` count among them."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    edits = _edits(model, Translator(base, new), new.get_vocab_size())
    sources, is_new = _sources(base, new, len(embedding.weight), plain_mean)
    for i in filter(None, map(new.token_to_id, to_learn)):
        is_new[i] = True
    tied = head is not None and head.weight is embedding.weight
    for_input, for_output = (
        (evenly, evenly) if plain_mean else (toward_both_ends if tied else toward_last, toward_first)
    )
    matrices = [
        (matrix, compose(matrix.data, sources, for_input if matrix is embedding.weight else for_output))
        for matrix in embedding_parameters(model)
    ]
    edges = [i for i, pair in enumerate(pairwise([False, *is_new, False])) if pair[0] != pair[1]]
    untrained = {"spans": [edges[at : at + 2] for at in range(0, len(edges), 2)]}
    for matrix, rows in matrices:
        replace_data(matrix, rows)
    # A ban that has spread to new tokens cannot be translated back, so `undo_swap` needs the original.
    model.vocabx_undo = [(holder, name, getattr(holder, name)) for holder, name, _ in edits if name in WORD_RULES]
    apply_edits(edits)
    return {UNTRAINED_KEY: untrained} if edges else {}


def undo_swap(model: Model, current: Tokenizer, base: Tokenizer, originals: Sequence[torch.Tensor]) -> None:
    """Give a swapped model its base vocabulary back. `originals` is the data that `embedding_parameters` had."""
    edits = _edits(model, Translator(current, base), len(originals[0]))
    for matrix, data in zip(embedding_parameters(model), originals, strict=True):
        replace_data(matrix, data.to(matrix.device))
    delattr(model.config, MANIFEST_KEY)
    apply_edits([*edits, *vars(model).pop("vocabx_undo", ())])


def _edits(model: Model, translator: Translator, new_size: int) -> list[Edit]:
    """The changes to the ids and the sizes that the model's configs and modules hold."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A vision or audio tower has a `padding_idx` that is no token's.
    holders = [module for module in model.modules() if module is embedding or embedding in module.children()]
    configs = [model.config, getattr(model, "generation_config", None)]
    edits = [edit for holder in (*configs, *holders) for edit in translator.edits(holder)]
    for holder in (model.config, model.config.get_text_config(), *model.modules()):
        edits += [(holder, name, new_size) for name in _SIZE_NAMES if vars(holder).get(name) == len(embedding.weight)]
    edits.append((embedding, "num_embeddings", new_size))
    if head is not None:
        edits.append((head, "out_features", new_size))
    return edits


def _sources(base: Tokenizer, new: Tokenizer, old_size: int, plain_mean: bool) -> tuple[list[list[int]], list[bool]]:
    """For each new id, the old ids that its embeddings are made from, and whether it is a new token's."""
    sources, is_new = [], []
    for ids in base_ids_of_all(base, new):
        ids = [i for i in ids if i < old_size]
        is_new.append(len(ids) > 1)
        sources.append(without_wrapping(base, ids) if is_new[-1] and not plain_mean else ids)
    return sources, is_new


def _generation_config(model: Model) -> dict[str, Any]:
    config = getattr(model, "generation_config", None)
    return config.to_dict() if config else {}


def _n_parameters(model: Model) -> int:
    def size(weights: torch.Tensor) -> int:
        packed = getattr(weights, "quant_state", None)
        return packed.shape.numel() if packed else getattr(weights, "ds_numel", weights.numel())

    return sum(map(size, model.parameters()))
