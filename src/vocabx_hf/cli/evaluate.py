import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from vocabx_hf.cli.flags import AsJson, DataReader, Margin, MetricName, QuoteExamples, takes_data_reader
from vocabx_hf.cli.printing import print_verdict
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.report import PASSING


@takes_data_reader(split="test")
def evaluate(
    reader: DataReader,
    adapted: Annotated[str, typer.Option(help="The adapted folder. The verdict goes into its report.")],
    control: Annotated[str | None, typer.Option(help="A plain fine-tune: a folder or a Hub id.")] = None,
    data: Annotated[str | None, typer.Option(help="Examples with answers, that neither model trained on.")] = None,
    metric: MetricName = None,
    margin: Margin = DEFAULT_MARGIN,
    rejudge: Annotated[
        bool, typer.Option("--rejudge", help="Judge the saved answers again, in place of --control and --data.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a verdict that the folder holds on other data.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="In the control's tokens. Default: twice the longest reference.")
    ] = None,
    quote_examples: QuoteExamples = False,
    answers: Annotated[
        Path | None, typer.Option(help="Where the answers are saved. Default: beside the adapted folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether an adapted model is as good as its control. Exits 1 if it is worse, or if that is unclear."""
    if rejudge and (control or data or max_new_tokens):
        raise VocabXError("--rejudge generates nothing. Leave out --control, --data and --max-new-tokens.")
    if not rejudge and not (control and data):
        raise VocabXError("Give --control and --data; or --rejudge, to judge the saved answers again.")
    examples = reader.read(data) if data else []
    options: dict[str, Any] = {"metric": metric, "margin": margin, "quote_examples": quote_examples}
    options |= {"answers_file": answers, "replace": replace}
    with redirect_stdout(sys.stderr):
        with needs_train_extra("`vocabx evaluate`"):
            from vocabx_hf.measure import evaluation

        if control:
            result = evaluation.evaluate(control, adapted, examples, max_new_tokens=max_new_tokens, **options)
        else:
            result = evaluation.rejudge(adapted, **options)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        from vocabx_hf.tokenizer.loading import stored_report

        report = stored_report(adapted) if Path(adapted).is_dir() else None
        print_verdict(result, report if report and report.evaluation == result else None)
    if result["verdict"] not in PASSING:
        raise typer.Exit(1)
