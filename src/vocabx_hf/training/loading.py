"""What a script passes to a trainer. The config, the model and the tokenizer are made here, before SFTTrainer would."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import trl
from peft import PeftConfig
from peft.utils.integrations import gather_params_ctx
from transformers import AutoConfig, BitsAndBytesConfig, PretrainedConfig, TrainerCallback, set_seed
from trl import SFTConfig, clone_chat_template
from trl.trainer.utils import create_model_from_path

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.hints import DataSet, Model, Processor
from vocabx_hf.model.loading import note_revision, revision_of
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.tokenizer.loading import load_processor


@dataclass
class TrainerInputs:
    """The arguments that the swap reads or replaces, under TRL's names. `loading` makes those that were left out."""

    model: Model = None
    """Its name, until `loading.ensure_model`."""
    args: SFTConfig = None
    processing_class: Processor = None
    train_dataset: DataSet = None
    eval_dataset: DataSet | Mapping[str, DataSet] | None = None
    formatting_func: Callable[[Any], Any] | None = None
    data_collator: Callable[[list[Any]], Any] | None = None
    peft_config: PeftConfig | None = None
    quantization_config: BitsAndBytesConfig | None = None
    callbacks: Sequence[TrainerCallback] | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """The rest, which go to the trainer as they came."""

    @classmethod
    def of_call(
        cls, init: Callable[..., None], positional: Sequence[Any], keywords: Mapping[str, Any]
    ) -> TrainerInputs:
        names = list(inspect.signature(init).parameters)[1:]  # The first is `self`.
        others = dict(**dict(zip(names, positional, strict=False)), **keywords)
        if others.get("processing_class") is None and "tokenizer" in others:  # Unsloth keeps the older name.
            others["processing_class"] = others.pop("tokenizer")
        known = {name: others.pop(name) for name in _NAMES if name in others}
        return cls(**known, others=others)

    @property
    def eval_sets(self) -> dict[str, DataSet]:
        """By the name that a message gives each."""
        if isinstance(self.eval_dataset, Mapping):
            return {f"evaluation ({name})": data_set for name, data_set in self.eval_dataset.items()}
        return {} if self.eval_dataset is None else {"evaluation": self.eval_dataset}

    @property
    def data_sets(self) -> dict[str, DataSet]:
        return {"training": self.train_dataset, **self.eval_sets}

    def as_keywords(self) -> dict[str, Any]:
        """Those that are None are left out, since not every trainer or release takes them."""
        return {name: getattr(self, name) for name in _NAMES if getattr(self, name) is not None} | self.others


_NAMES = [each.name for each in fields(TrainerInputs) if each.name != "others"]


def name_of(model: Model | str) -> str:
    return model if isinstance(model, str) else unwrapped(model).config.name_or_path


def ensure_config(inputs: TrainerInputs) -> SFTConfig:
    args = inputs.args
    if args is None:
        args = SFTConfig(f"{name_of(inputs.model).split('/')[-1]}-SFT")
    elif not isinstance(args, (SFTConfig, trl.SFTConfig)):  # Unsloth replaces the class.
        settings = {**args.to_dict(), "hub_token": args.hub_token}
        settings.pop("push_to_hub_token", None)
        args = trl.SFTConfig(**settings)
    inputs.args = args
    return args


def ensure_processor(inputs: TrainerInputs) -> Processor:
    if inputs.processing_class is None:
        name, keywords = name_of(inputs.model), loading_keywords(inputs.args)
        inputs.processing_class = load_processor(name, **keywords)
    return inputs.processing_class


def loading_keywords(args: SFTConfig) -> dict[str, Any]:
    given = {
        "trust_remote_code": getattr(args, "trust_remote_code", False),
        **(getattr(args, "model_init_kwargs", None) or {}),
    }
    return {name: given[name] for name in ("revision", "trust_remote_code", "token") if name in given}


def hub_access(inputs: TrainerInputs) -> dict[str, Any]:
    """The revision and the token with which the base's other files are read."""
    model, given = inputs.model, loading_keywords(inputs.args)
    loaded = None if isinstance(model, str) else revision_of(model)
    return {"revision": loaded or given.get("revision"), "token": given.get("token", inputs.args.hub_token)}


def ensure_model(inputs: TrainerInputs) -> Model:
    args, name = inputs.args, inputs.model
    if isinstance(name, str):
        keywords = {**loading_keywords(args), **(args.model_init_kwargs or {})}
        if inputs.quantization_config is not None:
            keywords["quantization_config"] = inputs.quantization_config
            inputs.quantization_config = None  # TRL refuses it beside a loaded model.
        if args.world_size > 1 or args.use_cpu or args.deepspeed_plugin is not None:
            keywords["device_map"] = None
        set_seed(args.seed)
        try:
            inputs.model = create_model_from_path(name, **keywords)
        except OSError as error:
            raise VocabXError(f"The model {name!r} has not loaded: {first_line(error)}. Check its files.") from error
        note_revision(inputs.model, keywords.get("revision"))
    return inputs.model


def config_of(model: Model | str, args: SFTConfig) -> PretrainedConfig:
    if not isinstance(model, str):
        return unwrapped(model).config
    try:
        return AutoConfig.from_pretrained(model, **loading_keywords(args))
    except (OSError, ValueError) as error:
        raise VocabXError(f"No model could be loaded from {model!r}: {first_line(error)}. Check the name.") from error


def unpartition_embeddings(model: Model) -> None:
    """Make the matrices whole if ZeRO-3 partitioned them as they loaded. Its engine partitions them again."""
    root, whole = unwrapped(model), {}
    for module in filter(None, (root.get_input_embeddings(), root.get_output_embeddings())):
        for name, weights in list(module.named_parameters(recurse=False)):
            if hasattr(weights, "ds_id"):
                if weights.ds_id not in whole:
                    with gather_params_ctx(weights, modifier_rank=None):
                        whole[weights.ds_id] = torch.nn.Parameter(weights.detach().clone(), weights.requires_grad)
                setattr(module, name, whole[weights.ds_id])


def apply_chat_template_path(inputs: TrainerInputs) -> list[str]:
    """TRL would do this after the swap, but the template decides the text to learn from, and may add tokens.

    Returns those tokens.
    """
    path, processor = inputs.args.chat_template_path, inputs.processing_class
    if path and Path(path).is_file() and os.fspath(path).endswith((".jinja", ".j2")):
        processor.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        set_seed(inputs.args.seed)
        return processor.convert_ids_to_tokens(clone_chat_template(inputs.model, processor, path)[2])
    return []
