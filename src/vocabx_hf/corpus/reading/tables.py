"""Read the rows of a table: delimited text, a workbook, Parquet or Arrow."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice
from typing import IO, Any

from vocabx_hf.corpus.examples.values import from_arrow
from vocabx_hf.corpus.reading.split_names import is_split, split_named
from vocabx_hf.errors import VocabXError, first_line

Record = tuple[str, Any]
"""A place, such as `line 3`, and the example there, or the VocabXError that says why there is none."""
IsHeader = Callable[[Iterable[str]], bool]

# A title and notes may stand above the header.
_MAX_TITLE_LINES = 20
_DELIMITERS = ",\t;|"
# The number formats that mean something other than the digits stored: a percentage, or leading or trailing zeros.
_NUMBER_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def read_delimited(lines: Callable[[], Iterator[str]], is_header: IsHeader) -> Iterator[Record]:
    """`lines` reads the file from its start."""
    csv.field_size_limit(2**31 - 1)
    rest = lines()
    widest: list[str] = []
    for n_before, line in enumerate(islice(rest, _MAX_TITLE_LINES), 1):  # noqa: B007
        readings = [(next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in _DELIMITERS]
        if found := [reading for reading in readings if is_header(reading[0])]:
            names, delimiter = max(found, key=lambda reading: len(reading[0]))
            break
        widest = widest if len(widest) > 1 else max(widest, *(names for names, _ in readings), key=len)
    else:
        raise _no_header(widest)
    _check_header(names)
    is_raw = delimiter == "\t" and _has_raw_quotes(lambda: islice(lines(), n_before, None), len(names))
    reader = csv.reader(
        rest,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in line,
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
    )
    while True:
        place = f"line {n_before + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield place, VocabXError(f"Its quoting is broken ({error}). Write a quote in a cell as two.")
            continue
        if any(cells[len(names) :]):
            fault = f"It has {len(cells)} cells for {len(names)} columns. Quote cells with {delimiter!r}."
            yield place, VocabXError(fault)
        elif _is_filled(cells, names):
            yield place, _named(cells, names)


def _has_raw_quotes(lines: Callable[[], Iterable[str]], n_columns: int) -> bool:
    """Many tab-separated files quote nothing. Each line is then a row, and reading quotes breaks or joins rows."""
    if n_columns < 2 or any(line.count("\t") != n_columns - 1 for line in lines() if line.strip()):
        return False
    try:
        return any("\n" in cell for row in csv.reader(lines(), delimiter="\t", strict=True) for cell in row)
    except csv.Error:
        return True


def _no_header(first: list[str]) -> VocabXError:
    if not any(first):
        return VocabXError("it is empty. Export it again.")
    shown = [name[:40] for name in first[:12]]
    return VocabXError(
        f"no header names the columns of an example: the table starts with {shown}. Call them `text`, or `prompt` and "
        "`completion`, or name them with --text-column, or with --prompt-column and --completion-column (and --chat, "
        "to put those through the chat template)."
    )


def _check_header(names: list[str]) -> None:
    folded = [name.strip().casefold() for name in names]
    if repeated := [name for name in folded if name and folded.count(name) > 1]:
        raise VocabXError(f"the header names {repeated[0]!r} twice. Rename one of them.")


def _is_filled(cells: list[str], names: list[str]) -> bool:
    """Not an empty row, nor the header again, as where two files were joined."""
    return any(cell.strip() for cell in cells) and cells != names


def _named(cells: list[str], names: list[str]) -> dict[str, str]:
    names = [name if name.strip() else f"column {i}" for i, name in enumerate(names, 1)]
    return dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def read_workbook(file: IO[bytes], is_header: IsHeader, split: str, say: Callable[[str], None]) -> Iterator[Record]:
    """Every visible sheet that has a header, other than those named for another split."""
    from openpyxl import load_workbook

    try:
        book, formulas = (load_workbook(file, read_only=True, data_only=each) for each in (True, False))
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if len(sheets) > 1 and any(split_named(sheet.title) for sheet in sheets):
            own = [sheet for sheet in sheets if is_split(sheet.title, split)]
            sheets = own or [sheet for sheet in sheets if split == "train" and not split_named(sheet.title)]
            if not sheets:
                raise VocabXError(f"its sheets are {book.sheetnames}, and none is {split!r}. Name one with --split.")
        read: list[str] = []
        widest: list[str] = []
        for sheet in sheets:
            both = sheet, formulas[sheet.title]
            for each in both:
                each.reset_dimensions()  # Some programs record a smaller range than they fill.
            rows = enumerate(zip(*(each.iter_rows() for each in both), strict=True), 1)
            for _, (row, _) in islice(rows, _MAX_TITLE_LINES):
                names = list(map(_shown, row))
                if is_header(names):
                    read.append(sheet.title)
                    yield from _sheet_records(rows, names, f"sheet {sheet.title!r}, row")
                    break
                widest = max(widest, names, key=len) if len(widest) < 2 else widest
    except (VocabXError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile and of the XML parser.
        raise VocabXError(f"it is not a whole workbook ({first_line(error)}). Save it again as .xlsx.") from error
    if not read:
        raise _no_header(widest)
    if others := [name for name in book.sheetnames if name not in read]:
        say(f"these sheets are hidden, of another split or without a header, and are not read: {others}.")


def _sheet_records(rows: Iterable[tuple[int, Any]], names: list[str], place: str) -> Iterator[Record]:
    _check_header(names)
    for number, (row, as_written) in rows:
        cells = list(map(_shown, row))
        # A program that writes a formula may store no result. An empty result is stored, as a string.
        blanks = [
            new.data_type == "f" and (old.value, old.data_type) == (None, "n")
            for old, new in zip(row, as_written, strict=True)
        ]
        if _is_filled(cells, names) or any(blanks):
            record: dict[str, Any] = _named(cells, names + [""] * (len(cells) - len(names)))
            for name, cell, is_blank in zip(record, row, blanks, strict=False):
                if is_blank:
                    record[name] = VocabXError(f"`{name}` holds a formula with no result. Save it from a spreadsheet.")
                elif cell.data_type == "e":
                    record[name] = VocabXError(f"`{name}` holds the error {cell.value}. Put its formula right.")
            yield f"{place} {number}", record


def _shown(cell: Any) -> str:
    """A cell's text. A date is written as in ISO 8601, since the way that it shows depends on the reader's locale."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, (int, float)):
        return str(value)
    if match := _NUMBER_FORMAT.fullmatch(cell.number_format):
        whole, decimals, percent = match.groups("")
        width = len(whole) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def read_parquet(file: IO[bytes]) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    return _arrow_records(ParquetFile(file).iter_batches())


def read_arrow(file: IO[bytes]) -> Iterator[Record]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return _arrow_records(ipc.open_stream(file))
    reader = ipc.open_file(file)
    return _arrow_records(map(reader.get_batch, range(reader.num_record_batches)))


def _arrow_records(batches: Iterable[Any]) -> Iterator[Record]:
    rows = (from_arrow(row, batch.schema, decodes_json=True) for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
