"""Unsloth gives a model its own ways to be saved. They start from the base's files, which hold the old ids."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model
from vocabx_hf.model.remap import unwrapped

_MERGED = "save_pretrained_merged"
_PREFIXES = ("save_pretrained_", "push_to_hub_")
_ADVICE = {
    "gguf": "run `vocabx export DIR --format gguf -o FILE` on that folder",
    "merged": "publish that folder with `vocabx push DIR REPO_ID`",
}


def take_over_saving(model: Model, export: Callable[[Path], None]) -> None:
    """`save_pretrained_merged` becomes our `export`, and Unsloth's other formats stop with advice."""
    for holder in {model, unwrapped(model)}:
        if _MERGED in vars(holder):
            for name in [name for name in vars(holder) if name.startswith(_PREFIXES)]:
                setattr(holder, name, partial(_refuse, name))
            setattr(holder, _MERGED, partial(_save_merged, export))


def _save_merged(
    export: Callable[[Path], None],
    save_directory: str,
    tokenizer: Any = None,
    save_method: str = "merged_16bit",
    **_: Any,
) -> None:
    """The folder gets the trainer's tokenizer, whichever is given."""
    if save_method != "merged_16bit":
        _refuse(f"{_MERGED}(save_method={save_method!r})")
    export(Path(save_directory))


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    advice = _ADVICE.get(name.rpartition("_")[2], "convert that folder")
    raise VocabXError(
        f"Unsloth's {name} would pair the trained weights with the base's token ids. Call {_MERGED}(DIR), and {advice}."
    )
