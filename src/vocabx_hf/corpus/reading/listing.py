"""Choose which of a folder's files are data, and of the split that was asked for."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from vocabx_hf.corpus.reading.files import DOCUMENT_FORMATS, FORMATS, KNOWN_FORMATS, RECORD_FORMATS, format_of
from vocabx_hf.corpus.reading.split_names import SPLIT_WORD, is_split, split_named
from vocabx_hf.errors import VocabXError

_NOT_DATA = re.compile(
    r"(?:(?:readme|licen[cs]e|copying|notice|citation|changelog|contributing|authors|credits|requirements)s?"
    r"(?:[-_.][\w.-]{1,12})?\.(?:txt|md|rst)|(?:dataset_infos?|dataset-metadata|croissant|package|package-lock)\.json)"
)
_SPLIT_AND_SHARD = re.compile(rf"{SPLIT_WORD.pattern}(?:[-_. ]?\d+(?:-of-\d+)?)?")
_N_NAMED = 8


def files_in(folder: Path, split: str, say: Callable[[str], None]) -> list[Path]:
    """The data files under a folder. `say` is told of the others, except hidden ones."""
    names = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    names = [
        name
        for name in names
        if not any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in name.parts)
    ]
    data = data_files(names, str(folder), say)
    own = _of_split(data, split, folder)
    if others := sorted(set(data) - set(own)):
        say(f"{folder}: not read, since they are not of the split {split!r}: {_listed(others)}.")
    return [folder / name for name in own]


def data_files(names: Sequence[Path], where: str, say: Callable[[str], None]) -> list[Path]:
    """A licence is not data. Nor is a script or a page that lies beside files of examples."""
    data = [name for name in names if format_of(name) in FORMATS and not _NOT_DATA.fullmatch(name.name.lower())]
    if any(format_of(name) in RECORD_FORMATS for name in data):
        data = [name for name in data if format_of(name) not in DOCUMENT_FORMATS]
    if not data:
        found = f", only {_listed(names)}" if names else ""
        raise VocabXError(f"{where} holds no data file{found}. The name of one ends in {KNOWN_FORMATS}.")
    if others := sorted(set(names) - set(data)):
        say(f"{where}: not read, since they are not data, or of no known format: {_listed(others)}.")
    return data


def _of_split(names: list[Path], split: str, folder: Path) -> list[Path]:
    marks = _split_marks(names)
    found = {split_named(marks.get(name, "")) for name in names}
    if not SPLIT_WORD.fullmatch(split.lower()):  # A name of the data set's own, such as `train_sft`.
        own = [name for name in names if is_split(name.as_posix(), split)]
    else:
        own = [name for name in names if is_split(marks.get(name, ""), split)]
    if len(found) == 1:
        return own or names
    # Files that name no split are for training, unless both that and another split have files of their own.
    if split == "train" and (found == {"train", None} or not own):
        own = [name for name in names if name not in marks or is_split(marks[name], split)]
    if not own:
        splits = sorted(filter(None, found))
        raise VocabXError(f"{folder} holds the splits {splits}, and no {split!r}. Name a split or a file.")
    return own


def _split_marks(names: Sequence[Path]) -> dict[Path, str]:
    """The part of each path that names its split, if one does.

    A split's word anywhere in a table's name counts. In a document's, such as blood-test-results.txt, it counts only
    if it is all of the name, or if another file has the same name but for the split.
    """
    twins = defaultdict(set)
    for name in names:
        twins[SPLIT_WORD.sub("", name.as_posix().lower())].add(split_named(name.as_posix()))
    marks = {}
    for name in names:
        is_loose = format_of(name) in RECORD_FORMATS or len(twins[SPLIT_WORD.sub("", name.as_posix().lower())]) > 1
        parts = [part for part in name.parts if split_named(part)]
        parts = [part for part in parts if is_loose or _SPLIT_AND_SHARD.fullmatch(part.lower().partition(".")[0])]
        if parts:
            marks[name] = parts[-1]
    return marks


def _listed(names: Sequence[Path]) -> str:
    more = f" and {len(names) - _N_NAMED:,} more" if len(names) > _N_NAMED else ""
    return ", ".join(name.as_posix() for name in names[:_N_NAMED]) + more
