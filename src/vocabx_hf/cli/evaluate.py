import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson, Encoding, Margin, MetricName, QuoteExamples, columns_of
from vocabx_hf.cli.printing import print_verdict
from vocabx_hf.errors import needs_train_extra
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.report import PASSING


def evaluate(
    control: Annotated[str, typer.Option(help="A plain fine-tune: a folder or a Hub id.")],
    adapted: Annotated[str, typer.Option(help="The adapted folder. The verdict goes into its report.")],
    data: Annotated[str, typer.Option(help="Examples with answers, that neither model trained on.")],
    metric: MetricName = None,
    margin: Margin = DEFAULT_MARGIN,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="In the control's tokens. Default: twice the longest reference.")
    ] = None,
    quote_examples: QuoteExamples = False,
    answers: Annotated[
        Path | None, typer.Option(help="Where to save the answers. Default: beside the adapted folder.")
    ] = None,
    prompt_column: Annotated[str | None, typer.Option(help="The column that holds prompts.")] = None,
    completion_column: Annotated[str | None, typer.Option(help="The column that holds answers.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt through the chat template.")] = False,
    split: Annotated[str, typer.Option(help="The split of a Hub or saved data set.")] = "test",
    data_config: Annotated[str | None, typer.Option(help="The config of a Hub data set.")] = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Say whether an adapted model is as good as its control. Exits 1 if it is worse, or if that is unclear."""
    from vocabx_hf.corpus.reading.sources import Source

    columns = columns_of({"prompt_column": prompt_column, "completion_column": completion_column})
    examples = Source(data, columns, data_config, split, encoding=encoding, chat=chat)
    with redirect_stdout(sys.stderr):
        with needs_train_extra("`vocabx evaluate`"):
            from vocabx_hf.measure import evaluation

        result = evaluation.evaluate(
            control, adapted, examples, metric=metric, margin=margin, max_new_tokens=max_new_tokens,
            quote_examples=quote_examples, answers_file=answers,
        )  # fmt: skip
    print(json.dumps(result, indent=2)) if as_json else print_verdict(result)
    if result["verdict"] not in PASSING:
        raise typer.Exit(1)
