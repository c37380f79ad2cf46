"""The commands that learn a vocabulary and touch no weights: `analyze`, `build` and `compare`."""

import json
import sys
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from vocabx_hf.cli.flags import AsJson, BuildRequest, Output, Overwrite, takes_build_request
from vocabx_hf.cli.printing import print_result, print_table, print_tables, print_tokens, print_warnings
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders.writing import atomic_write, check_not_base, staged_output
from vocabx_hf.options import VocabXConfig
from vocabx_hf.publish.tables import comparison_table, forecast_table
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, change, saving, visible

# With its bars, this much of an answer fills two lines of a terminal.
_SHOWN_CHARACTERS = 110
# Of each kind. --details lists them all.
_N_KEYS_NAMED = 4
Plot = Annotated[Path, Option("--plot", help="The SVG file to draw the plot in.")]
_MARK = "Drawn by vocabx compare"


@takes_build_request
def analyze(
    request: BuildRequest,
    details: Annotated[bool, Option("--details", help="Print every table of the report.")] = False,
    fail_below: Annotated[
        float | None, Option(min=0, max=100, help="Exit 1 if under this percentage of answer tokens is saved.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Forecast what would be saved, and show what is protected. For an adapted model, show how it fits the data."""
    from vocabx_hf.vocabulary.remaining import advise

    report = _drift(request, fail_below is not None)
    if report is None:
        report = request.learn().report
        report.route = advise(report, request.config.resolved_preset.min_examples)
    print_warnings(report)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        _print_summary(report, details)
    saved = 100 * saving(report.written_tokens)
    if fail_below is not None and saved < fail_below:
        print(f"The saving, {saved:.1f}%, is below {fail_below:g}%.", file=sys.stderr)
        raise Exit(1)


def _drift(request: BuildRequest, needs_saving: bool) -> Report | None:
    from vocabx_hf.tokenizer.loading import load_tokenizer, stored_report
    from vocabx_hf.vocabulary.drift import is_of_new_data, measure_drift

    report = stored_report(request.model)
    if not report or report.options["method"] == CONTROL:
        return None
    if request.config != VocabXConfig():
        raise VocabXError(f"{request.model} is adapted already, so the options would have no effect. Name its base.")
    request.data.renderer = None  # It would load the model as a base.
    report.forget_measurements()
    report.warnings = []  # They are about the data that it was learnt from.
    quoting = measure_drift(report, load_tokenizer(request.model), request.data)
    report.warnings += quoting
    request.add_to_report(report)
    if needs_saving and not is_of_new_data(report):
        raise VocabXError(
            f"The base of {request.model} is not at hand, and its method keeps none of the base's merges, so the "
            "saving on new data cannot be counted. Leave out --fail-below."
        )
    return report


def _print_summary(report: Report, details: bool) -> None:
    if report.route:
        print(report.route["advice"])
    what = "Answer tokens" if "assistant" in report.tokens["fields"] else "Tokens"
    print(f"{what}: {change(report.written_tokens)}, on {report.tokens['data']}.\n")
    if report.example["after"]:
        for label, tokens in (("Before", report.example["before"]), ("After", report.example["after"])):
            print_tokens(label, tokens, None if details else _n_shown(tokens))
        print()
    if details:
        print_tables(report)
        print(report)
        return
    if report.forecast:
        print_table(forecast_table(report))
        print()
    print(f"{_protected(report)} --details says more.")


def _n_shown(tokens: Sequence[str]) -> int:
    return max(sum(end <= _SHOWN_CHARACTERS for end in accumulate(map(len, tokens))), 1)


def _protected(report: Report) -> str:
    clauses = []
    for kind, treatment in (("decision", "one token a label"), ("copy", "left as the base splits it")):
        keys = [visible(found["key"]) for found in report.protected["keys"] if found["kind"] == kind]
        more = f" and {len(keys) - _N_KEYS_NAMED:,} more" if len(keys) > _N_KEYS_NAMED else ""
        if keys:
            clauses.append(f"{', '.join(keys[:_N_KEYS_NAMED])}{more} ({kind}: {treatment})")
    return f"Protected: {'; '.join(clauses)}." if clauses else "No key is protected."


@takes_build_request
def build(request: BuildRequest, output: Output, overwrite: Overwrite = False, as_json: AsJson = False) -> None:
    """Write the new tokenizer and its report. The model's folder may hold only a tokenizer."""
    check_not_base(output, request.model)
    with staged_output(output, overwrite, makes_model=False) as folder:
        from vocabx_hf.publish.licences import copy_licences
        from vocabx_hf.publish.rendering import write_report

        vocabulary = request.learn()
        vocabulary.tokenizer.save_pretrained(folder)
        copy_licences(request.model, folder, output)
        write_report(vocabulary.report, folder)
    print_result(vocabulary.report, as_json, in_one_line=True)


@takes_build_request
def compare(request: BuildRequest, plot: Plot = Path("vocabx_compare.svg"), as_json: AsJson = False) -> None:
    """Run every method on the same examples, held-out split and size. With --method, only that one and vocabx."""
    if plot.suffix != ".svg" or not plot.parent.is_dir():
        raise VocabXError(f"The plot cannot be written to {plot}. Give --plot a name ending in .svg, in a folder.")
    if plot.exists() and _MARK.encode() not in plot.read_bytes():
        raise VocabXError(f"{plot} is not a plot of this command's. Give --plot another name.")
    from vocabx_hf.publish.plots import comparison_plot
    from vocabx_hf.vocabulary.compare import compare as compare_methods

    methods = list(dict.fromkeys(("vocabx", request.config.method))) if "method" in request.named else []
    result = compare_methods(request.learner(), request.data, request.eval_data, methods)
    if request.n_skipped:
        print(f"Warning: {request.skipped_warning}", file=sys.stderr)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_table(comparison_table(result))
    atomic_write(plot, f"{comparison_plot(result)}<!-- {_MARK} -->\n")
    print(f"The plot is in {plot}.", file=sys.stderr)
