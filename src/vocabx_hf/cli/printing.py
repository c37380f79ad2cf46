"""Show a report on the terminal. Users' text is never read as markup."""

import json
import sys
from collections.abc import Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from vocabx_hf.publish.outline import headlines, tables
from vocabx_hf.publish.tables import Table, evaluation_tables, verdict_sentence
from vocabx_hf.report import Report, printable, sections

_COLOURS = ("black on #fde2b8", "black on #cdeed6", "black on #cfe3fa")


def print_warnings(report: Report) -> None:
    for warning in report.warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def print_result(report: Report, as_json: bool, in_one_line: bool = False) -> None:
    print_warnings(report)
    summary = str(report) if in_one_line else "\n".join(report.summary)
    print(json.dumps(report.to_dict(), indent=2) if as_json else summary)
    if report.evaluation and not as_json:
        print_verdict(report.evaluation, report)


def print_verdict(result: sections.Evaluation, report: Report | None = None) -> None:
    """With the report that holds the verdict, what the model saves too."""
    for table in evaluation_tables(result):
        print_table(table)
        print()
    for figure, label, basis in headlines(report) if report else ():
        print(f"{figure} {label} ({basis})")
    print(verdict_sentence(result))


def print_tables(report: Report) -> None:
    for table in tables(report):
        if table.rows:
            print_table(table)


def print_table(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    for i, name in enumerate(table.header):
        shown.add_column(name, justify="right" if table.is_numeric(i) else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(Text, row))
    Console(highlight=False).print(Text(table.title, style="bold"), Text(table.caption, style="dim"), shown, sep="\n")


def print_tokens(label: str, tokens: Sequence[str], n_shown: int | None = None) -> None:
    """Tokens in alternating colours, or between bars where there is no colour."""
    console = Console(highlight=False)
    pieces = [Text(printable(token), style=_COLOURS[i % len(_COLOURS)]) for i, token in enumerate(tokens[:n_shown])]
    if len(pieces) < len(tokens):
        pieces.append(Text("…"))
    joint = Text("" if console.color_system and not console.no_color else "│")
    heading = Text(f"{label}, {len(tokens)} token{'' if len(tokens) == 1 else 's'}:", style="bold")
    console.print(heading, joint.join(pieces), sep="\n", soft_wrap=True)
