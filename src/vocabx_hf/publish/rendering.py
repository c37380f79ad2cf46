"""Write a folder's report in all its forms: JSON, the list of tokens, the page, the plots and the card."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from vocabx_hf.folders import PAGE_FILE
from vocabx_hf.folders.writing import atomic_write, replacing
from vocabx_hf.publish import outline, plots
from vocabx_hf.publish.card import folder_kind, write_card
from vocabx_hf.publish.evaluation_tables import verdict_sentence
from vocabx_hf.publish.table import Quoted
from vocabx_hf.publish.weights import quantisation_of
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, printable
from vocabx_hf.tokenizer.loading import reads_images

# A full stop is safe unless it may make a link.
_ACTIVE = re.compile(r"[^\w ,/.-]|_|-(?=-)|(?<=www)\.")


def update_report(report: Report, folder: Path, tags: Iterable[str] = ()) -> None:
    """`write_report` for a folder that is in use: the card never says one thing and the report another."""
    with replacing(folder, outdated=()) as draft:
        write_report(report, draft, tags, like=folder)


def write_report(report: Report, folder: Path, tags: Iterable[str] = (), like: Path | None = None) -> None:
    """`like` holds the model that the card is about, if `folder` does not."""
    tables = outline.tables(report)
    drawn = {table.plot: plots.draw(report, table.plot) for table in tables if table.plot}
    kind = folder_kind(like or folder)
    has_images = reads_images(str(like or folder))
    context = {
        "report": report,
        "tables": tables,
        "plots": drawn,
        "kind": kind,
        "reads_images": has_images,
        "quantisation": quantisation_of(like or folder),
        "has_model": kind in ("model", "untrained"),
        "is_control": report.options.get("method") == CONTROL,
        "verdict": report.evaluation and verdict_sentence(report.evaluation),
        "fault": outline.fault_of(report),
        "headlines": outline.headlines(report),
        "limits": outline.LIMITS,
        "example_lines": outline.example_lines(report),
        "example_caption": outline.example_caption(report),
    }
    report.save(folder)
    for name, svg in drawn.items():
        atomic_write(folder / f"vocabx_{name}.svg", svg)
    atomic_write(folder / PAGE_FILE, _template("page.html.jinja").render(context))
    card = _template("card.md.jinja").render(context)
    write_card(folder / "README.md", card, report, kind, tags, has_images)


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("vocabx_hf.publish"),
        autoescape=".html" in name,
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    environment.tests["quoted"] = lambda cell: isinstance(cell, Quoted)
    environment.filters |= {
        "base64": lambda text: base64.b64encode(text.encode()).decode(),
        "printable": printable,
        "plain": _plain,
        "code": _code,
    }
    return environment.get_template(name)


def _plain(text: str) -> str:
    """Text that Markdown, HTML, maths and templates all leave alone: what they would act on becomes an entity."""
    return _ACTIVE.sub(lambda match: f"&#{ord(match[0])};", text)


def _code(text: str) -> str:
    """A code span, where the text cannot end it or the table's cell. That keeps the raw card readable."""
    if not text.strip() or re.search(r"[`|<$]|\{[{%]", text):
        return f"<code>{_plain(text)}</code>"
    # Markdown takes one space off each end, if both have one.
    return f"` {text} `" if text[0] == text[-1] == " " else f"`{text}`"
