import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson, Job, takes_job
from vocabx_hf.cli.printing import print_table
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import write_whole
from vocabx_hf.options import Options

Plot = Annotated[Path, typer.Option("--plot", help="The SVG file to draw the plot in.")]
_MARK = "Drawn by vocabx compare"


@takes_job
def compare(job: Job, plot: Plot = Path("vocabx_compare.svg"), as_json: AsJson = False) -> None:
    """Run every method on the same rows, held-out split and ceiling. With --method, only that one and vocabx."""
    if plot.suffix != ".svg" or not plot.parent.is_dir():
        raise VocabXError(f"The plot cannot be written to {plot}. Give --plot a name ending in .svg, in a folder.")
    if plot.exists() and _MARK.encode() not in plot.read_bytes():
        raise VocabXError(f"{plot} is not a plot of this command's. Give --plot another name.")
    from vocabx_hf.publish.comparison import comparison_plot, comparison_table
    from vocabx_hf.vocabulary import comparison
    from vocabx_hf.vocabulary.start import Start

    options = {name: value for name, value in job.keywords.items() if name not in ("chat_template", "example")}
    start = Start(job.model, Options(**options), job.keywords["chat_template"])
    methods = list(dict.fromkeys(("vocabx", options["method"]))) if "method" in options else []
    result = comparison.compare(start, job.data, job.eval_data, methods)
    if job.n_skipped:
        print(f"Warning: {job.skipped_warning}", file=sys.stderr)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_table(comparison_table(result))
    write_whole(plot, f"{comparison_plot(result)}<!-- {_MARK} -->\n")
    print(f"The plot is in {plot}.", file=sys.stderr)
