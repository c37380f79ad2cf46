"""The formats of `vocabx export`, one module each. `vocabx_hf.registry` lists them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
