"""Load a base tokenizer, and what its folder or Hub repo says about the model that it belongs to."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants, hf_hub_download, metadata_load, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from yaml import YAMLError

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import REPORT_FILE, TOKENS_FILE
from vocabx_hf.hints import FastTokenizer, Processor
from vocabx_hf.report import Report, sections

_ONE_ID = re.compile(r"(?:^|_)token_(?:id|index)$")
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "row_col_ids", "image_ids", "video_ids", "audio_ids")
# The settings of `generate` that ban, bias or force words by their ids.
WORD_RULES = ("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")
_access: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar("access")


@contextmanager
def reading(name: str, revision: str | None = None, token: str | bool | None = None) -> Iterator[None]:
    """Within the block, the files of the Hub repo `name` are read at this revision and with this token."""
    before = _access.set({**_access.get({}), name: {"revision": revision, "token": token}})
    try:
        yield
    finally:
        _access.reset(before)


def load_tokenizer(source: Any, **keywords: Any) -> Any:
    """A transformers tokenizer, from one, a `tokenizers.Tokenizer`, a name, a folder or a tokenizer.json."""
    if isinstance(source, Tokenizer):
        return PreTrainedTokenizerFast(tokenizer_object=source)
    if isinstance(source, (str, os.PathLike)):
        name = os.fspath(source)
        try:
            is_file = Path(name).is_file()
            source = (
                PreTrainedTokenizerFast(tokenizer_file=name)
                if is_file
                else AutoTokenizer.from_pretrained(name, **keywords)
            )
            if not hasattr(source, "backend_tokenizer") and repo_file(name, "tekken.json"):
                source = AutoTokenizer.from_pretrained(name, mistral_format=False, **keywords)
        except Exception as error:  # The Hub client, JSON and Rust each raise their own kinds.
            raise VocabXError(
                f"No tokenizer could be loaded from {name!r}: {first_line(error)}. Check the path or Hub id; "
                "for a gated or private model, run `hf auth login`."
            ) from error
        if not is_file and reads_images(name):  # Its processor's template is the one that is served.
            source.chat_template = repo_config(name, "chat_template.json").get("chat_template", source.chat_template)
    if not hasattr(source, "backend_tokenizer"):
        raise VocabXError(
            f"{type(source).__name__} is not a tokenizer backed by `tokenizers`. Pass a model's name, a fast "
            "transformers tokenizer (for Mistral's, load it with mistral_format=False), or a tokenizers.Tokenizer."
        )
    return source


def backend_of(tokenizer: FastTokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer).backend_tokenizer


def untruncated(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, or a copy of it that neither pads nor truncates."""
    if tokenizer.padding or tokenizer.truncation:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return tokenizer


def reads_images(name: str) -> bool:
    if "vision_config" not in repo_config(name, "config.json"):
        return False
    return any(repo_file(name, f"{kind}_config.json") for kind in ("processor", "preprocessor"))


def load_processor(name: str, **keywords: Any) -> Any:
    """The processor of a model that reads images, and otherwise its tokenizer."""
    if not reads_images(name):
        return load_tokenizer(name, **keywords)
    if repo_file(name, "tekken.json"):
        keywords["mistral_format"] = False
    return transformers.AutoProcessor.from_pretrained(name, **keywords)


def tokenizer_of(processor: Processor) -> Any:
    """A tokenizer, or a copy of a processor's with the processor's chat template, which is the one that is served."""
    if not hasattr(processor, "tokenizer"):
        return processor
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer


def repo_file(name: str, filename: str) -> Path | None:
    """A file of a model's folder or Hub repo, if there is one to be had."""
    if not name:
        return None
    if Path(name).exists():
        return Path(name, filename) if Path(name, filename).is_file() else None
    with _absent_or_explained(name):
        return Path(hf_hub_download(name, filename, **_access.get({}).get(name, {})))
    return None


@contextmanager
def _absent_or_explained(name: str) -> Iterator[None]:
    """A file that the repo lacks is no error, nor is one that was never fetched when offline. A failed download is."""
    try:
        yield
    except Exception as error:  # The Hub's client raises those of requests or of httpx, by version.
        if isinstance(error, LocalEntryNotFoundError):
            # The Hub could not be asked, or a mirror said 404 without the header by which the Hub names a missing file.
            response = getattr(error.__cause__, "response", None)
            is_absent = constants.HF_HUB_OFFLINE or getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND
        else:  # A tokenizer that was made in memory may have any name.
            is_absent = isinstance(error, (EntryNotFoundError, HFValidationError, RepositoryNotFoundError))
        if is_absent and not isinstance(error, GatedRepoError):
            return
        raise VocabXError(
            f"The files of {name} have not downloaded: {first_line(error)}. Check the connection and your login; or "
            "set HF_HUB_OFFLINE=1 to go on with the files that are here."
        ) from error


def repo_folder(name: str, filenames: Sequence[str]) -> Path | None:
    """A model's folder, or one with those of `filenames` that its Hub repo has."""
    if not name or Path(name).exists():
        return Path(name) if name and Path(name).is_dir() else None
    with _absent_or_explained(name):
        wanted = [*filenames, "config.json"]  # The Hub's client warns if nothing matches.
        folder = Path(snapshot_download(name, allow_patterns=wanted, **_access.get({}).get(name, {})))
        return folder if folder.is_dir() else None
    return None


def repo_config(name: str, filename: str) -> dict[str, Any]:
    path = repo_file(name, filename)
    try:
        return json.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except ValueError as error:
        raise VocabXError(f"{path} is not valid JSON ({first_line(error)}). Restore it.") from error


def context_of(name: str) -> int | None:
    """The most tokens that a model reads, if its config says."""
    config = repo_config(name, "config.json")
    return (config.get("text_config") or config).get("max_position_embeddings") or config.get("n_positions")


def model_class(name: str) -> Any:
    """The class that loads all of a model. `AutoModelForCausalLM` refuses some with a vision tower, or drops it."""
    config = repo_config(name, "config.json")
    architecture = next(iter(config.get("architectures") or ()), "")
    whole = architecture.endswith("ForConditionalGeneration") and getattr(transformers, architecture, None)
    return whole or transformers.AutoModelForCausalLM


def stored_report(name: str) -> Report | None:
    path = repo_file(name, REPORT_FILE)
    return Report.load(path, repo_file(name, TOKENS_FILE)) if path else None


def report_of(tokenizer: FastTokenizer) -> Report | None:
    """The one that an adapted tokenizer carries, or else the one that is stored beside it."""
    return getattr(tokenizer, "vocabx_report", None) or stored_report(tokenizer.name_or_path)


def describe_base(name: str) -> sections.Base:
    """The base's name and licence. A local path is cut to its last part, since reports get published."""
    card: dict[str, Any] = {}
    readme = repo_file(name, "README.md")
    with suppress(ValueError, YAMLError):  # A card with broken metadata gives no licence.
        card = (metadata_load(readme) if readme else None) or {}
    is_local = not name or Path(name).exists()
    licence: dict[str, Any] = {key: card[key] for key in ("license", "license_name", "license_link") if key in card}
    shown = Path(name).resolve().name if name and is_local else name
    return {"name": shown or "an unnamed model", "on_hub": not is_local, "licence": licence}


def holds_ids(name: str) -> bool:
    """Whether a config's field or an attribute of this name holds a token id, or a list of them."""
    return bool(_ONE_ID.search(name)) or name in _LISTS_OF_IDS


def config_ids(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[int]]]:
    """Each field of a config and its sub-configs that holds token ids.

    >>> list(config_ids({"text_config": {"eos_token_id": 2, "vocab_size": 9}}))
    [('text_config.eos_token_id', [2])]
    """
    for name, value in config.items():
        if isinstance(value, Mapping) and name != "vocabx":
            yield from config_ids(value, f"{prefix}{name}.")
        elif holds_ids(str(name)) and isinstance(value, (int, list, tuple)):
            ids = [value] if isinstance(value, int) else value
            yield prefix + name, [i for i in ids if isinstance(i, int) and i >= 0]


def config_words(config: Mapping[str, Any]) -> Iterator[list[int]]:
    """The ids of each word that a config or its sub-configs single out, wherever in an answer it may stand.

    >>> list(config_words({"generation": {"bad_words_ids": [[4, 5]], "stop_token_ids": [7, 8]}}))
    [[4, 5], [7], [8]]
    """
    for name, value in config.items():
        if name in WORD_RULES or str(name).endswith("_token_ids"):
            # `begin_suppress_tokens` binds the first token alone, and often names a space.
            yield from sequences_in(name, value) if name != "begin_suppress_tokens" else ()
        elif isinstance(value, Mapping) and name != "vocabx":
            yield from config_words(value)


def sequences_in(name: str, value: Any) -> Iterator[list[int]]:
    """The runs of ids in a config's field. In a flat list, each id stands alone."""
    for entry in value if isinstance(value, (list, tuple, Mapping)) else ():
        if name == "sequence_bias":
            yield list(entry if isinstance(value, Mapping) else entry[0])
        elif not isinstance(entry, (list, tuple)):
            yield from [[entry]] if isinstance(entry, int) and entry >= 0 else ()
        elif entry and isinstance(entry[0], (list, tuple)):
            yield from sequences_in(name, entry)
        else:
            yield list(entry)
