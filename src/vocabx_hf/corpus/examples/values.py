"""Read one cell or field as the text, the flag or the JSON that its author meant."""

import json
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

from vocabx_hf.errors import VocabXError

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class ArrowStruct(dict[str, Any]):
    """An object from Arrow that had nulls: its own, or the keys of the column's other objects. Arrow cannot tell."""


def parsed(value: Any, name: str) -> Any:
    """A list or an object, which tables and OpenAI's API hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
        raise VocabXError(f"`{name}` is text, but not valid JSON ({cause}). Write it with json.dumps.") from error
    except RecursionError as error:
        raise VocabXError(f"`{name}` is nested too deeply to read. Flatten it.") from error


def as_text(value: Any, name: str) -> str:
    """
    >>> as_text(21, "input"), as_text({"score": 4}, "completion")
    ('21', '{"score": 4}')
    """
    if isinstance(value, str):
        return value
    if isinstance(value, VocabXError):  # A spreadsheet's cell that holds an error matters only if it is read.
        raise value
    if isinstance(value, (date, time, Decimal)):
        return str(value)
    try:
        if not _lost_nulls(value):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        found = value if isinstance(value, float) else type(value).__name__
        raise VocabXError(f"`{name}` holds {found}, which is neither text nor JSON. Give it as a string.") from error
    raise VocabXError(
        f"`{name}` holds an object with nulls, which Arrow may have filled in. Store it as text, with json.dumps."
    )


def _lost_nulls(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return isinstance(value, ArrowStruct) or any(map(_lost_nulls, items))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def as_flag(value: Any) -> bool | None:
    """True or false as JSON and tables write them; None for anything else."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, (str, int, float)) else None


def from_arrow(value: Any, kind: Any, decodes_json: bool = False) -> Any:
    """Arrow gives every object the keys of all the others, as nulls. Take them out of a value of type `kind`."""
    if isinstance(value, str) and not decodes_json:
        return value
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value) if decodes_json and value is not None else value
    if isinstance(value, dict) and hasattr(kind, "names"):
        kept = {
            key: from_arrow(item, kind.field(key).type, decodes_json) if key in kind.names else item
            for key, item in value.items()
            if item is not None
        }
        return kept if len(kept) == len(value) else ArrowStruct(kept)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [from_arrow(item, kind.value_type, decodes_json) for item in value]
    return value
