"""Write a file or a model's folder whole, or not at all.

A command writes over nothing that it cannot make again, unless it is told to.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import (
    ANSWERS_FILE,
    MODEL_FILES,
    REPORT_FILE,
    SEEN_FILE,
    STALE_FILES,
    beside,
    has_weights,
    holds_trained_model,
    model_files,
)

# The pickled arguments of an earlier save hold its Hub token, and earlier releases kept the answers in the folder.
_OF_THE_OLD_MODEL = (
    *MODEL_FILES, *STALE_FILES, "tekken.json", "chat_template.json", "training_args.bin", ANSWERS_FILE, SEEN_FILE,
)  # fmt: skip
# Nothing loads without these, so they are the first to go and the last to come.
_KEYSTONES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft, which takes the file's place if the block succeeds. A full disk or a kill leaves the old file."""
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def atomic_write(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(text.encode())


@contextmanager
def atomic_folder(output: Path, outdated: tuple[str, ...] = _OF_THE_OLD_MODEL) -> Iterator[Path]:
    """Yield a draft folder. If the block succeeds, its files enter `output`, and those that match `outdated` go.

    Checkpoints and the user's other files stay. The folder's README.md is in the draft, to be updated. If a kill
    stops the files as they move, the next write finishes that first.
    """
    output = output.resolve()
    clear_drafts(output)
    scratch = Path(tempfile.mkdtemp(prefix=_draft_prefix(output), dir=_place_for_drafts(output)))
    try:
        with FileLock(scratch / "lock"):
            draft = scratch / "new"
            draft.mkdir()
            if (output / "README.md").is_file():
                shutil.copyfile(output / "README.md", draft / "README.md")
            yield draft
            if not draft.exists():  # The block has put it elsewhere.
                return

            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            if output.exists():
                (scratch / "outdated").write_text("\n".join(outdated))
                draft.rename(scratch / "whole")
                _move_files(scratch, output)
            else:
                output.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(output)
    finally:
        _move_files(scratch, output)  # Ctrl-C may have stopped the first try.
        shutil.rmtree(scratch, ignore_errors=True)


def clear_drafts(output: Path) -> None:
    """Finish or remove what killed runs left. A live one holds its lock."""
    for scratch in {*_nearest_parent(output).glob(".*"), *output.glob(".*")}:
        if scratch.name.startswith(_draft_prefix(output)):
            with suppress(Timeout):
                with FileLock(scratch / "lock", timeout=0):
                    _move_files(scratch, output)
                shutil.rmtree(scratch, ignore_errors=True)


def can_write(folder: Path) -> bool:
    """Whether the folder could be made, if it is not there yet."""
    return os.access(folder if folder.exists() else _nearest_parent(folder), os.W_OK)


def _must_stay(output: Path) -> bool:
    """Whether the folder's drafts must lie in it, and not beside it."""
    return Path.cwd().is_relative_to(output) or os.path.ismount(output)


def _place_for_drafts(output: Path) -> Path:
    parent = _nearest_parent(output)
    return output if output.is_dir() and (_must_stay(output) or not os.access(parent, os.W_OK)) else parent


def _nearest_parent(output: Path) -> Path:
    return next((parent for parent in output.parents if parent.exists()), output)


def _draft_prefix(output: Path) -> str:
    return f".{output.name}.vocabx-draft."


def _move_files(scratch: Path, output: Path) -> None:
    """Old and new files never load together. The draft's name says how far this came, so it can be taken up again."""
    whole, moving = scratch / "whole", scratch / "moving"
    if whole.exists():
        output.mkdir(parents=True, exist_ok=True)
        listed = scratch / "outdated"
        outdated = tuple(listed.read_text().split("\n")) if listed.exists() else _OF_THE_OLD_MODEL
        for path in _keystones_first(model_files(output, outdated)):
            _remove(path)
        whole.rename(moving)
    for path in reversed(_keystones_first(list(moving.glob("*")))):
        if path.is_dir():
            _remove(output / path.name)
        path.replace(output / path.name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _keystones_first(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: _KEYSTONES.index(path.name) if path.name in _KEYSTONES else len(_KEYSTONES))


@contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Keep this machine's other runs out of `output`. The lock goes with the process, however that ends."""
    name = hashlib.sha256(bytes(output.resolve())).hexdigest()[:24]
    path = Path(tempfile.gettempdir(), f"vocabx-{name}.lock")
    try:
        lock = FileLock(path, timeout=0, mode=0o666).acquire()
    except Timeout:
        raise VocabXError(f"Another run is writing {output}. Wait for it, or choose another folder.") from None
    with lock:
        try:
            yield
        finally:
            # The file goes while it is still locked. A run that has just opened it gets no lock, since `filelock`
            # refuses a file that has lost its name.
            with suppress(OSError):  # It may be another user's. On Windows, `filelock` removes it.
                path.unlink()


@contextmanager
def staged_output(output: Path, overwrite: bool = False, *, makes_model: bool = True) -> Iterator[Path]:
    """`atomic_folder` for a command: the folder is locked and checked first, and a saved model outlives an error."""
    output = output.resolve()
    with lock_output(output):
        check_writable(output, overwrite, makes_model)
        with atomic_folder(output) as draft:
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
    if _must_stay(output):
        raise VocabXError(f"{output} is a mount or holds the working directory, so it stays. Name a folder in it.")
    clear_drafts(output)
    if overwrite or not any(output.glob("*")):
        return
    advice = "Choose another folder, or --overwrite."
    if holds_trained_model(output) or (has_weights(output) and not makes_model):
        raise VocabXError(f"{output} holds a model, an adapter or a checkpoint, which would be lost. {advice}")
    if not (output / REPORT_FILE).exists():
        raise VocabXError(f"{output} holds files that vocabx did not write. {advice}")
