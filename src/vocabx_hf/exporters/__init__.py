"""The formats of `vocabx export`, one module each, and what they are asked for. `vocabx_hf.registry` lists them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.folders.writing import check_not_base
from vocabx_hf.tokenizer.loading import repo_config


@dataclass(frozen=True)
class ExportRequest:
    folder: Path
    output: Path
    base: str | None = None
    """The model that an adapter belongs to, if not the one that its config names."""
    overwrite: bool = False
    dtype: str | None = None
    """How the weights are stored, if not in the format's default way."""
    data: str | None = None
    """Examples like those to be served, for a format that may split them differently."""
    allow_mismatch: bool = False
    reading: dict[str, Any] = field(default_factory=lambda: {"split": "test"})
    """The settings of the `Source` that reads `data`."""


def named_base(folder: str) -> str:
    adapter_config = repo_config(folder, "adapter_config.json")
    if not adapter_config:
        raise VocabXError(f"{folder} holds no adapter. A folder with whole weights is ready to serve as it is.")
    return adapter_config.get("base_model_name_or_path") or ""


def base_of(request: ExportRequest) -> str:
    named = named_base(str(request.folder))
    base = request.base or named
    for source in (base, str(request.folder)):
        check_not_base(request.output, source)
    return base


def check_fits(folder: str, base: str, fingerprint: str) -> None:
    """`fingerprint` names the vocabulary that `base` was swapped to."""
    of_adapter = repo_config(folder, "tokenizer_config.json").get("vocabx", {}).get("fingerprint")
    if of_adapter not in (None, fingerprint):
        raise VocabXError(f"{base} has another vocabulary than the adapter. Give --base the model that it began from.")
