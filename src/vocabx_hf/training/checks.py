"""Refuse, before training, what would train wrongly or could not be saved or pushed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from vocabx_hf.errors import VocabXError
from vocabx_hf.folders.writing import check_not_base
from vocabx_hf.hints import AnyTrainer, FastTokenizer, Model
from vocabx_hf.model.remap import embedding_parameters, swap_metadata, unwrapped
from vocabx_hf.publish.hub import create_repo
from vocabx_hf.publish.rendering import read_card
from vocabx_hf.tokenizer.loading import tokenizer_of
from vocabx_hf.tokenizer.manifest import is_adapted, manifest_of
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.processes import run_on_main, say


def check_output(args: Any, base: str) -> None:
    check_not_base(Path(args.output_dir), base)
    read_card(Path(args.output_dir, "README.md"))
    if not args.push_to_hub:
        return
    repo_id = args.hub_model_id or Path(args.output_dir).absolute().name
    if args.hub_private_repo is None:
        args.hub_private_repo = True
    # Pushes from checkpoints send all of output_dir, unverified.
    args.hub_strategy = type(args.hub_strategy)("end")
    run_on_main(lambda: create_repo(repo_id, args.hub_private_repo, args.hub_token))
    say(f"{repo_id} gets one commit, when training ends; checkpoints are not pushed.")


def check_same_vocabulary(config: Any, tokenizer: FastTokenizer) -> None:
    if swap_metadata(config).get("fingerprint") != manifest_of(tokenizer).get("fingerprint"):
        raise VocabXError(
            "The model and the tokenizer may have different vocabularies: vocabx has not written them together. Load "
            "both from one folder, be it the base's, a control's or an adapted model's. (The callback changes a "
            "script's tokenizer in place.)"
        )


def check_holds_tokenizer(trainer: AnyTrainer, tokenizer: FastTokenizer) -> None:
    held = tokenizer_of(trainer.processing_class)
    if manifest_of(held).get("fingerprint") != manifest_of(tokenizer).get("fingerprint"):
        raise VocabXError(
            "The trainer has taken another tokenizer than the one that was swapped, so its data has the old ids. Pass "
            "the tokenizer once, as processing_class=."
        )


def check_other_models(trainer: AnyTrainer) -> None:
    """A reference model or a teacher reads the trained model's ids. TRL compares only the vocabularies' sizes."""
    fingerprints = {swap_metadata(unwrapped(trainer.model).config)["fingerprint"]}
    if not is_adapted(tokenizer_of(trainer.processing_class)):
        fingerprints.add(None)  # A control has its base's ids.
    for attribute, model in _models_of(trainer):
        if swap_metadata(model.config).get("fingerprint") in fingerprints or _has_own_tokenizer(trainer, attribute):
            continue
        role = "reference model" if attribute == "ref_model" else attribute
        raise VocabXError(
            f"The trainer's {role}, {model.name_or_path or type(model).__name__}, has another vocabulary, so it would "
            "misread every id. Load it from the adapted folder, or train it with vocabulary= naming that folder. To "
            "distil from a model with the base's vocabulary, give SFTTrainer VocabXCallback(teacher=...)."
        )


def _models_of(trainer: AnyTrainer) -> Iterator[tuple[str, Model]]:
    """Each model that reads text, with the trainer's attribute that holds it: alone, wrapped or among others."""
    for attribute, value in vars(trainer).items():
        if isinstance(value, (dict, torch.nn.ModuleDict)):
            value = list(value.values())
        for held in value if isinstance(value, (list, tuple, torch.nn.ModuleList)) else [value]:
            modules = held.modules() if isinstance(held, torch.nn.Module) else ()
            model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
            if model is not None and hasattr(model.config.get_text_config(), "vocab_size"):
                yield attribute, model


def _has_own_tokenizer(trainer: AnyTrainer, attribute: str) -> bool:
    """Such a model is given text. TRL has `reward_processing_classes` for `reward_funcs`, and `teacher_tokenizer`."""
    role = attribute.lstrip("_").partition("_")[0]
    names = (f"{role}_tokenizer", f"{role}_processing_class", f"{role}_processing_classes")
    return any(getattr(trainer, name, None) for name in names)


def check_sharding(trainer: AnyTrainer) -> None:
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise VocabXError("FSDP1 flattens the weights, so they could not be exported. Set fsdp_version to 2.")


def check_optimizer(inputs: TrainerInputs) -> None:
    model, optimizer = inputs.model, (inputs.others.get("optimizers") or [None])[0]
    with_lora = inputs.peft_config is not None or model is not unwrapped(model)
    if not with_lora and not all(matrix.requires_grad for matrix in embedding_parameters(model)):
        raise VocabXError(
            "The embedding or the head is frozen, so the new embeddings would never train. Unfreeze both."
        )
    if optimizer is not None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(matrix) not in held or optimizer.state.get(matrix) for matrix in embedding_parameters(model)):
            raise VocabXError(
                "The optimizer would miss the new embeddings: it lacks the embedding or the head, or has stepped on "
                "the old ones. Give it all of model.parameters(), or pass optimizer_cls_and_kwargs= instead."
            )
