import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson, Job, Output, Overwrite, takes_job
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import needs_train_extra
from vocabx_hf.folders import check_not_base, staged
from vocabx_hf.options import Recipe


@takes_job
def adapt(
    job: Job,
    output: Output,
    epochs: Annotated[float, typer.Option(min=0, help="0 swaps the vocabulary and does not train.")] = Recipe.epochs,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="Default: by the model's size.")] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = Recipe.batch_size,
    max_length: Annotated[int, typer.Option(min=2, help="The most tokens in one example.")] = Recipe.max_length,
    lora_rank: Annotated[int, typer.Option(min=0, help="0 trains every weight.")] = Recipe.lora_rank,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Build the vocabulary, swap it in, fine-tune, verify and report. With --eval-data, measure quality too."""
    check_not_base(output, job.model)
    recipe = Recipe(epochs, learning_rate, batch_size, max_length, lora_rank, job.keywords.get("seed", 0))
    with staged(output, overwrite) as folder, redirect_stdout(sys.stderr):
        rows, eval_rows = list(job.data), job.eval_data and list(job.eval_data)
        with needs_train_extra("`vocabx adapt`"):
            from vocabx_hf.training.adapt import adapt_model

        report, _ = adapt_model(job.model, lambda: job.learn(rows, eval_rows), rows, eval_rows, recipe, folder)
    print_result(report, as_json)
