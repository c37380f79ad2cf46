import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson, BuildRequest, takes_build_request
from vocabx_hf.cli.printing import print_table
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders.writing import atomic_write

Plot = Annotated[Path, typer.Option("--plot", help="The SVG file to draw the plot in.")]
_MARK = "Drawn by vocabx compare"


@takes_build_request
def compare(request: BuildRequest, plot: Plot = Path("vocabx_compare.svg"), as_json: AsJson = False) -> None:
    """Run every method on the same examples, held-out split and size. With --method, only that one and vocabx."""
    if plot.suffix != ".svg" or not plot.parent.is_dir():
        raise VocabXError(f"The plot cannot be written to {plot}. Give --plot a name ending in .svg, in a folder.")
    if plot.exists() and _MARK.encode() not in plot.read_bytes():
        raise VocabXError(f"{plot} is not a plot of this command's. Give --plot another name.")
    from vocabx_hf.publish.comparison import comparison_plot, comparison_table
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
