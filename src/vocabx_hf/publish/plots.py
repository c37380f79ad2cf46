"""The report's two plots, and that of `vocabx compare`, as SVG. They hold none of the users' text."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from vocabx_hf.publish.outline import SOURCES
from vocabx_hf.report import Report, saving

_BLUE = "#2f6fb5"
_GREY = "#9aa3ad"
_STYLE = {
    "svg.hashsalt": "vocabx",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.usetex": False,
}


def draw(report: Report, name: str) -> str:
    plot = {"sources": _sources, "curve": _curve}[name]
    return _as_svg(partial(plot, report), (5.4, 3))


def comparison_plot(comparison: dict[str, Any]) -> str:
    return _as_svg(partial(_methods, comparison), (6.4, 1.4 + 0.4 * len(comparison["methods"])))


def _as_svg(draw_on: Callable[[Figure], None], inches: tuple[float, float]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=inches, layout="constrained")
        draw_on(figure)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return svg.getvalue()


def _sources(report: Report, figure: Figure) -> None:
    points = sorted((point, name) for name, point in report.sources["points"].items() if point)
    axes = figure.add_subplot()
    colours = [_GREY if name == "fixed_system" or point < 0 else _BLUE for point, name in points]
    bars = axes.barh([SOURCES.get(name, name) for _, name in points], [point for point, _ in points], color=colours)
    for bar, (point, _) in zip(bars, points, strict=True):
        axes.text(max(point, 0), bar.get_y() + bar.get_height() / 2, f" {point:.1%}", va="center")
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("Cost saved (estimated)")


def _curve(report: Report, figure: Figure) -> None:
    sizes, savings = zip(*report.curve["points"], strict=True)
    axes = figure.add_subplot()
    axes.semilogx(sizes, savings, color=_BLUE, marker="o", markevery=[-1])
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="Tokens in the vocabulary", ylabel="Cost saved (estimated)")
    axes.grid(alpha=0.3)


def _methods(comparison: dict[str, Any], figure: Figure) -> None:
    methods = sorted(comparison["methods"], key=lambda method: -method["cost"]["after"])
    axes = figure.add_subplot()
    series = (0.2, "total", "Tokens (measured)", _GREY), (-0.2, "cost", "Cost (estimated)", _BLUE)
    for shift, key, label, colour in series:
        savings = [saving(method[key]) for method in methods]
        bars = axes.barh([i + shift for i in range(len(methods))], savings, 0.4, color=colour, label=label)
        axes.bar_label(bars, [f"{value:.1%}" for value in savings], padding=2, fontsize=7)
    axes.set_yticks(range(len(methods)), [method["name"] for method in methods])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.margins(x=0.15)
    axes.set_xlabel(f"Saved on {comparison['data']}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
