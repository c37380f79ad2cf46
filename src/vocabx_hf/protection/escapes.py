"""Read text as its writer meant it. By default, `json.dumps` escapes every letter that is not in ASCII."""

import html
import json
from collections.abc import Sequence
from urllib.parse import unquote

import regex

_ESCAPE = regex.compile(r"(?P<json>(?:\\u[dD][89abAB]\w\w)?\\u[0-9a-fA-F]{4}|\\[nrt\\])|&#?\w{2,8};|(?:%[89A-F]\w)+")


def unescaped(text: str) -> str:
    """The text without the escapes of JSON, HTML and URLs."""
    return _ESCAPE.sub(_meaning, text)


def unescaped_with_offsets(text: str) -> tuple[str, Sequence[int]]:
    r"""The unescaped text, and where each of its characters, and its end, was.

    >>> unescaped_with_offsets(r"S\u00f6ren")
    ('Sören', [0, 1, 7, 8, 9, 10])
    """
    parts, offsets, done = [], list[int](), 0
    for match in _ESCAPE.finditer(text):
        meant = _meaning(match)
        parts += [text[done : match.start()], meant]
        offsets += range(done, match.start())
        offsets += [match.start() + i * len(match[0]) // len(meant) for i in range(len(meant))]
        done = match.end()
    if not parts:
        return text, range(len(text) + 1)
    return "".join([*parts, text[done:]]), [*offsets, *range(done, len(text) + 1)]


def _meaning(escape: regex.Match[str]) -> str:
    try:
        return json.loads(f'"{escape[0]}"') if escape["json"] else unquote(html.unescape(escape[0]))
    except ValueError:
        return escape[0]
