"""The transformers tokenizer that holds a new vocabulary, and saves itself so that stock loaders read it verbatim."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.models.auto import tokenization_auto

from vocabx_hf.folders import DECOY_FILE, STALE_FILES
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.loading import repo_config
from vocabx_hf.tokenizer.manifest import is_adapted, manifest_of

_SHIM_FILE = "tokenization_vocabx.py"
_SHIM = '''"""Naming this file makes transformers read tokenizer.json as it is. It need not be run."""

from transformers import PreTrainedTokenizerFast


class VocabXTokenizer(PreTrainedTokenizerFast):
    pass
'''
# Converters read this file first, and stop at one that is not SentencePiece's. From tokenizer.json they would take the
# tokens and drop the patterns, with no error. Ollama sends it only if it looks binary. transformers ignores it.
_DECOY = b"\0This is no SentencePiece model. For llama.cpp and Ollama, run: vocabx export DIR --format gguf -o FILE\n"
# For these, transformers 5 ignores `tokenizer_class` and silently rebuilds the pipeline, unless `auto_map` is set.
_REBUILT_MODEL_TYPES = {
    *("qwen2", "qwen3_5", "qwen3_5_moe"),
    *getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ()),
}
_SETTINGS = (
    "chat_template", "response_template", "chat_control_tokens", "model_max_length", "padding_side",
    "truncation_side", "split_special_tokens",
)  # fmt: skip


class AdaptedTokenizer(PreTrainedTokenizerFast):
    vocabx_report: Report | None = None
    """Mirrors the report of the `Vocabulary` that holds this tokenizer, so that every save includes it."""

    def save_pretrained(self, save_directory: Any, *arguments: Any, **keywords: Any) -> tuple[str, ...]:
        files = super().save_pretrained(save_directory, *arguments, **keywords)
        if self.vocabx_report:
            self.vocabx_report.save(Path(save_directory))
        return files

    def _save_pretrained(self, save_directory: Any, file_names: tuple[str, ...], **keywords: Any) -> tuple[str, ...]:
        """Runs after the config is written and before any push, so this is the place to put the config right."""
        folder, config_path = Path(save_directory), Path(file_names[0])
        config = json.loads(config_path.read_text(encoding="utf-8"))
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
        if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 cannot load a list there.
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if named := config.pop("model_specific_special_tokens", None):
            config["extra_special_tokens"] = named
        for key in ("auto_map", "backend", "is_local", "local_files_only"):
            config.pop(key, None)
        model_types = {
            manifest_of(self).get("model_type"),
            repo_config(str(folder), "config.json").get("model_type"),
        }
        if model_types & _REBUILT_MODEL_TYPES:
            # The slow class and the fast one. With `use_fast=False`, transformers 4 fails if the first is None.
            config["auto_map"] = {"AutoTokenizer": [f"{Path(_SHIM_FILE).stem}.VocabXTokenizer"] * 2}
            (folder / _SHIM_FILE).write_text(_SHIM, encoding="utf-8")
        config_path.write_text(json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
        for name in STALE_FILES:  # An earlier save of the base left them, and some loaders prefer them.
            (folder / name).unlink(missing_ok=True)
        if is_adapted(self):
            (folder / DECOY_FILE).write_bytes(_DECOY)
        return super()._save_pretrained(save_directory, file_names, **keywords)


def has_decoy(folder: Path) -> bool:
    return (folder / DECOY_FILE).is_file() and (folder / DECOY_FILE).read_bytes() == _DECOY


def wrap(backend: Tokenizer, like: Any) -> AdaptedTokenizer:
    """A transformers tokenizer for `backend`, with the template, named tokens and settings of `like`."""
    settings = {name: value for name in _SETTINGS if (value := getattr(like, name, None)) is not None}
    # Named by its text alone, a token would be added again without its flags, such as `rstrip`.
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    roles = {name: str(token) for name, token in like.special_tokens_map.items() if not isinstance(token, list)}
    standard = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
    settings |= {name: added.get(token, token) for name, token in roles.items() if name in standard}
    if model_specific := {name: token for name, token in roles.items() if name not in standard}:
        settings["extra_special_tokens"] = model_specific
    tokenizer = AdaptedTokenizer(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **settings,
    )
    if others := [added.get(token, token) for token in like.all_special_tokens if token not in roles.values()]:
        tokenizer.add_special_tokens({"additional_special_tokens": others})
    tokenizer.name_or_path = like.name_or_path
    return tokenizer


def replace_in_place(tokenizer: FastTokenizer, new: Any) -> None:
    """Turn a script's own tokenizer object into `new`, so that all who hold it follow."""
    state = dict(new.__dict__)
    tokenizer.__class__ = AdaptedTokenizer
    tokenizer.__dict__.clear()
    tokenizer.__dict__.update(state)
