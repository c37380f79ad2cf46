"""Make the config, the model and the tokenizer as SFTTrainer would, since the swap needs them first."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from transformers import AutoConfig, set_seed
from trl import SFTConfig, clone_chat_template
from trl.trainer.utils import create_model_from_path

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.revision import note_revision, revision_of
from vocabx_hf.tokenizer.loading import load_processor


def by_name(init: Callable[..., None], positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a trainer's `__init__`, all by name."""
    names = list(inspect.signature(init).parameters)[1:]
    return dict(**dict(zip(names, positional, strict=False)), **keywords)


def name_of(model: Any) -> str:
    return model if isinstance(model, str) else unwrapped(model).config.name_or_path


def ensure_config(arguments: dict[str, Any]) -> Any:
    args = arguments.get("args")
    if args is None:
        args = SFTConfig(f"{name_of(arguments['model']).split('/')[-1]}-SFT")
    elif not isinstance(args, SFTConfig):
        settings = {**args.to_dict(), "hub_token": args.hub_token}
        settings.pop("push_to_hub_token", None)
        args = SFTConfig(**settings)
    arguments["args"] = args
    return args


def ensure_processor(arguments: dict[str, Any]) -> Any:
    if arguments.get("processing_class") is None:
        name, keywords = name_of(arguments["model"]), loading_keywords(arguments["args"])
        arguments["processing_class"] = load_processor(name, **keywords)
    return arguments["processing_class"]


def loading_keywords(args: Any) -> dict[str, Any]:
    given = {
        "trust_remote_code": getattr(args, "trust_remote_code", False),
        **(getattr(args, "model_init_kwargs", None) or {}),
    }
    return {name: given[name] for name in ("revision", "trust_remote_code", "token") if name in given}


def hub_access(arguments: dict[str, Any]) -> dict[str, Any]:
    """The revision and the token with which the base's other files are read."""
    model, given = arguments["model"], loading_keywords(arguments["args"])
    loaded = None if isinstance(model, str) else revision_of(model)
    return {"revision": loaded or given.get("revision"), "token": given.get("token", arguments["args"].hub_token)}


def ensure_model(arguments: dict[str, Any]) -> Any:
    args, name = arguments["args"], arguments["model"]
    if isinstance(name, str):
        keywords = {**loading_keywords(args), **(args.model_init_kwargs or {})}
        if arguments.get("quantization_config") is not None:
            keywords["quantization_config"] = arguments.pop("quantization_config")
        if args.world_size > 1 or args.use_cpu or args.deepspeed_plugin is not None:
            keywords["device_map"] = None
        set_seed(args.seed)
        try:
            arguments["model"] = create_model_from_path(name, **keywords)
        except OSError as error:
            raise VocabXError(f"The model {name!r} has not loaded: {first_line(error)}. Check its files.") from error
        note_revision(arguments["model"], keywords.get("revision"))
    return arguments["model"]


def config_of(model: Any, args: Any) -> Any:
    if not isinstance(model, str):
        return unwrapped(model).config
    try:
        return AutoConfig.from_pretrained(model, **loading_keywords(args))
    except (OSError, ValueError) as error:
        raise VocabXError(f"No model could be loaded from {model!r}: {first_line(error)}. Check the name.") from error


def unpartition_embeddings(model: Any) -> None:
    """Make the matrices whole if ZeRO-3 partitioned them as they loaded. Its engine partitions them again."""
    root, whole = unwrapped(model), {}
    for module in filter(None, (root.get_input_embeddings(), root.get_output_embeddings())):
        for name, weights in list(module.named_parameters(recurse=False)):
            if hasattr(weights, "ds_id"):
                if weights.ds_id not in whole:
                    with gather_params_ctx(weights, modifier_rank=None):
                        whole[weights.ds_id] = torch.nn.Parameter(weights.detach().clone(), weights.requires_grad)
                setattr(module, name, whole[weights.ds_id])


def apply_chat_template_path(arguments: dict[str, Any]) -> list[str]:
    """TRL would do this after the swap, but the template decides the text to learn from, and may add tokens.

    Returns those tokens.
    """
    path, processor = arguments["args"].chat_template_path, arguments["processing_class"]
    if path and Path(path).is_file() and os.fspath(path).endswith((".jinja", ".j2")):
        processor.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        set_seed(arguments["args"].seed)
        return processor.convert_ids_to_tokens(clone_chat_template(arguments["model"], processor, path)[2])
    return []
