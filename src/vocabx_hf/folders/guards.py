"""The one rule for what a command may write over: nothing that it cannot make again, unless it is told to."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import REPORT_FILE, beside, has_weights, holds_trained_model
from vocabx_hf.folders.writing import clear_drafts, must_stay, replacing


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Keep this machine's other runs out of `output`. The lock goes with the process, however that ends."""
    name = hashlib.sha256(bytes(output.resolve())).hexdigest()[:24]
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(Path(tempfile.gettempdir(), f"vocabx-{name}.lock"), timeout=0, mode=0o666))
        except Timeout:
            raise VocabXError(f"Another run is writing {output}. Wait for it, or choose another folder.") from None
        yield


@contextmanager
def staged(output: Path, overwrite: bool = False, *, makes_model: bool = True) -> Iterator[Path]:
    """`replacing` for a command: the folder is claimed and checked first, and a finished model outlives an error."""
    output = output.resolve()
    with claimed(output):
        check_writable(output, overwrite, makes_model)
        with replacing(output) as draft:
            try:
                yield draft
            except BaseException as error:
                if not (has_weights(draft) and (draft / "tokenizer.json").exists()):
                    raise
                kept = set_beside(draft, output, "unfinished")
                raise VocabXError(f"{first_line(error)}. The model as it was saved is in {kept}.") from error


def set_beside(draft: Path, output: Path, suffix: str) -> Path:
    """Move a model to a new folder beside `output`, and return that."""
    names = (beside(output, suffix if number == 1 else f"{suffix}-{number}") for number in count(1))
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    return draft.rename(next(path for path in names if not path.exists()))


def check_not_base(output: Path, base: str) -> None:
    if base and output.exists() and Path(base).exists() and output.samefile(base):
        raise VocabXError(f"{output} is the base model's own folder. Choose another output folder.")


def check_writable(output: Path, overwrite: bool, makes_model: bool = True) -> None:
    output = output.resolve()
    if output.exists() and not output.is_dir():
        raise VocabXError(f"{output} is a file. Name a folder for the output.")
    if must_stay(output):
        raise VocabXError(f"{output} is a mount or holds the working directory, so it stays. Name a folder in it.")
    clear_drafts(output)
    if overwrite or not any(output.glob("*")):
        return
    advice = "Choose another folder, or --overwrite."
    if holds_trained_model(output) or (has_weights(output) and not makes_model):
        raise VocabXError(f"{output} holds a model, an adapter or a checkpoint, which would be lost. {advice}")
    if not (output / REPORT_FILE).exists():
        raise VocabXError(f"{output} holds files that vocabx did not write. {advice}")
