"""Read the records of one file, as people really save it. Every value stays the text that it was."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples.messages import is_message
from vocabx_hf.corpus.examples.shapes import MAX_EXAMPLE_CHARACTERS
from vocabx_hf.corpus.reading.split_names import is_split, split_named
from vocabx_hf.corpus.reading.tables import IsHeader, Record, read_arrow, read_delimited, read_parquet, read_workbook
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.progress import warn

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
DOCUMENT_FORMATS = (
    ".md", ".markdown", ".mdx", ".rst", ".adoc", ".tex", ".py", ".js", ".jsx", ".ts", ".tsx", ".java", ".kt", ".c",
    ".h", ".cc", ".cpp", ".hpp", ".cs", ".go", ".rs", ".rb", ".php", ".swift", ".scala", ".r", ".sql", ".sh",
)  # fmt: skip
"""Each such file is one example."""
FORMATS = (*RECORD_FORMATS, ".txt", *DOCUMENT_FORMATS)
KNOWN_FORMATS = f"{', '.join(RECORD_FORMATS)} or .txt, or is that of a document, such as .md or .py"

_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class ReadOptions:
    is_header: IsHeader
    """Whether these names, of a table's line or of an object's keys, are of the columns that make an example."""
    say: Callable[[str], None] = warn
    encoding: str | None = None
    split: str = "train"
    whole_files: bool = False
    """Whether a .txt file is one example, and not one a line."""


def format_of(path: Path) -> str:
    """
    >>> format_of(Path("train.JSONL.gz"))
    '.jsonl'
    """
    path = Path(path.name.lower())
    return path.with_suffix("").suffix if path.suffix in _OPENERS else path.suffix


def read_file(path: Path, options: ReadOptions) -> Iterator[Record]:
    suffix = format_of(path)
    if suffix not in FORMATS:
        raise VocabXError(f"{path} is of no known format. Save it so that its name ends in {KNOWN_FORMATS}.")

    def say(message: str) -> None:
        options.say(f"{path}: {message}")

    try:
        if suffix in (".xlsx", ".parquet", ".arrow"):
            # These readers jump about in a file, which a compressed stream cannot.
            with _open(path) as file:
                whole = io.BytesIO(file.read()) if path.suffix.lower() in _OPENERS else file
                if suffix == ".xlsx":
                    yield from read_workbook(whole, options.is_header, options.split, say)
                else:
                    yield from read_parquet(whole) if suffix == ".parquet" else read_arrow(whole)
            return
        lines = partial(_lines, path, options.encoding)
        if suffix in (".csv", ".tsv"):
            yield from read_delimited(lines, options.is_header)
        elif suffix in RECORD_FORMATS:
            yield from _json(lines, options, say)
        elif suffix == ".txt" and not options.whole_files:
            yield from _plain_lines(lines, say)
        elif (text := "".join(lines())).strip():
            yield "line 1", text
    except (UnicodeError, LookupError) as error:
        raise VocabXError(
            f"{path} cannot be decoded: {first_line(error)}. Name its encoding with --encoding (such as "
            "cp1252, which Windows uses in Western Europe), or save it as UTF-8."
        ) from error
    except (OSError, EOFError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, VocabXError):
            raise VocabXError(f"{path}: {error}") from error
        raise VocabXError(f"{path} cannot be read: {first_line(error)}. Save it again.") from error


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path.open(mode), compression="zstd"))


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd, ".zstd": _open_zstd,
}  # fmt: skip


def _open(path: Path) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """With universal newlines: a file saved with CRLF gives the examples of one saved with LF."""
    with _open(path) as start:
        encoding = encoding or json.detect_encoding(start.read(4))  # It tells UTF-8, -16 and -32 apart.
    # A .json file may hold everything on one line. In any other, a line is read no further than an example may go.
    most = -1 if format_of(path) == ".json" else 4 * MAX_EXAMPLE_CHARACTERS
    with io.TextIOWrapper(_open(path), encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
            if len(line) == most:
                raise VocabXError(f"line {number} has over {most:,} characters. Split it into shorter examples.")
            yield line.removeprefix("\ufeff")


def _plain_lines(lines: Callable[[], Iterator[str]], say: Callable[[str], None]) -> Iterator[Record]:
    first = list(islice(filter(str.strip, lines()), 10))
    if first and all(isinstance(_parse_json(line), dict) for line in first):
        say("its lines look like JSON records, and are read as plain text. To read them as records, rename it .jsonl.")
    return ((f"line {n}", line.rstrip("\n")) for n, line in enumerate(lines(), 1) if line.strip())


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text.rstrip())  # Or a line that was cut short would fail at the start of the next.
    except json.JSONDecodeError as error:
        return VocabXError(f"This is not valid JSON: {error.msg} at column {error.colno}.")
    except RecursionError:
        return VocabXError("This JSON is nested too deeply to read. Flatten it.")


def _json(lines: Callable[[], Iterator[str]], options: ReadOptions, say: Callable[[str], None]) -> Iterator[Record]:
    """One value a line, or values spread over lines, whichever the file's name."""
    filled = ((number, line) for number, line in enumerate(lines(), 1) if line.strip())
    head = list(islice(filled, 2))
    if len(head) == 2 and not _is_unfinished(*(line for _, line in head)):
        yield from ((f"line {number}", _parse_json(line)) for number, line in chain(head, filled))
    elif len(head) == 1:
        yield from _examples_in(_parse_json(head[0][1]), f"line {head[0][0]}", options, say)
    else:
        for number, value in _json_values("".join(lines())):
            yield from _examples_in(value, f"line {number}", options, say)


def _is_unfinished(first: str, second: str) -> bool:
    """Whether a file's first line opens a value that the next goes on with, and is not just a broken example."""
    if not isinstance(_parse_json(first), VocabXError):
        return False
    return first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[")) or second.lstrip().startswith('"')


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    at, number, decoder = 0, 1, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, at):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise VocabXError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
        except RecursionError as error:
            raise VocabXError("its JSON is nested too deeply to read. Flatten it.") from error
        yield number + text.count("\n", at, start.start()), value
        at, number = end, number + text.count("\n", at, end)


def _examples_in(value: Any, place: str, options: ReadOptions, say: Callable[[str], None]) -> Iterator[Record]:
    """A whole file's value is an example, a list of them, or an object that holds that list or one for each split."""
    if isinstance(value, dict) and not options.is_header(value):
        lists = [
            key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], (dict, list))
        ]
        if any(map(split_named, lists)):
            lists = [key for key in lists if is_split(key, options.split)]
            if not lists:
                raise VocabXError(f"it holds {list(value)}, and no split {options.split!r}. Name one with --split.")
        elif len(lists) > 1:
            raise VocabXError(f"it holds several lists, {lists}. Save the list of examples as a file of its own.")
        if lists:
            if others := [key for key in value if key != lists[0]]:
                say(f"the examples are those under {lists[0]!r}. Not read: {', '.join(map(repr, others))}.")
            value = value[lists[0]]
    if isinstance(value, list) and not (value and is_message(value[0])):
        yield from ((f"row {number}", example) for number, example in enumerate(value, 1))
    else:
        yield place, value
