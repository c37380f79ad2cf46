"""The report's two plots, as SVG. They hold none of the users' text."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from vocabx_hf.publish.outline import SOURCES
from vocabx_hf.report import Report

BLUE, GREY = "#2f6fb5", "#9aa3ad"
_STYLE = {
    "svg.hashsalt": "vocabx",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.usetex": False,
}


def draw(report: Report, name: str) -> str:
    return as_svg(partial({"sources": _sources, "curve": _curve}[name], report), (5.4, 3))


def as_svg(draw_on: Callable[[Figure], None], inches: tuple[float, float]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=inches, layout="constrained")
        draw_on(figure)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return svg.getvalue()


def _sources(report: Report, figure: Figure) -> None:
    points = sorted((point, name) for name, point in report.sources["points"].items() if point)
    axes = figure.add_subplot()
    colours = [GREY if name == "fixed_system" or point < 0 else BLUE for point, name in points]
    bars = axes.barh([SOURCES.get(name, name) for _, name in points], [point for point, _ in points], color=colours)
    for bar, (point, _) in zip(bars, points, strict=True):
        axes.text(max(point, 0), bar.get_y() + bar.get_height() / 2, f" {point:.1%}", va="center")
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("Cost saved (estimated)")


def _curve(report: Report, figure: Figure) -> None:
    sizes, savings = zip(*report.curve["points"], strict=True)
    axes = figure.add_subplot()
    axes.semilogx(sizes, savings, color=BLUE, marker="o", markevery=[-1])
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="Tokens in the vocabulary", ylabel="Cost saved (estimated)")
    axes.grid(alpha=0.3)
