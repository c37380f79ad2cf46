import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli import flags
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders import check_not_base, check_writable, control_folder, staged
from vocabx_hf.options import DEFAULT_MARGIN, FinetuneConfig, VocabXConfig
from vocabx_hf.registry import CONTROL


@flags.takes_build_request
def adapt(
    request: flags.BuildRequest,
    output: flags.Output,
    epochs: Annotated[
        float, typer.Option(min=0, help="0 swaps the vocabulary and does not train.")
    ] = FinetuneConfig.epochs,
    learning_rate: flags.LearningRate = None,
    batch_size: flags.BatchSize = FinetuneConfig.batch_size,
    max_length: flags.MaxLength = FinetuneConfig.max_length,
    lora_rank: flags.LoraRank = FinetuneConfig.lora_rank,
    load_in_4bit: Annotated[
        bool, typer.Option("--load-in-4bit", help="Train with QLoRA, at rank 16 unless --lora-rank says otherwise.")
    ] = False,
    control: Annotated[
        bool, typer.Option("--control", help="Train a control too, into OUTPUT-control, and end in a verdict.")
    ] = False,
    metric: flags.MetricName = None,
    margin: flags.Margin = DEFAULT_MARGIN,
    quote_examples: flags.QuoteExamples = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Build the vocabulary, swap it in, fine-tune, verify and report. With --eval-data, measure quality too."""
    check_not_base(output, request.model)
    if load_in_4bit and not epochs:
        raise VocabXError("With --epochs 0 nothing trains, so 4 bits would only round the weights. Leave one out.")
    if not control and (metric or quote_examples or margin != DEFAULT_MARGIN):
        raise VocabXError("--metric, --margin and --quote-examples are for the verdict. Add --control.")
    if control:
        if not epochs or request.config.method == CONTROL:
            raise VocabXError("With --epochs 0 or --method none, there is nothing to compare. Leave out --control.")
        check_not_base(control_folder(output), request.model)
        check_writable(control_folder(output), overwrite)
    lora_rank = lora_rank or (16 if load_in_4bit else 0)
    recipe = FinetuneConfig(epochs, learning_rate, batch_size, max_length, lora_rank, request.config.seed)
    with redirect_stdout(sys.stderr):
        with staged(output, overwrite, trains=epochs > 0 or _is_untrained(output)) as folder:
            examples, held_out = list(request.data), request.eval_data and list(request.eval_data)
            with needs_train_extra("`vocabx adapt`"):
                from vocabx_hf.measure.evaluation import check_margin, compare, split_for_verdict
                from vocabx_hf.measure.own_metric import load_metric
                from vocabx_hf.training.recipes.adapt import adapt_model

            if control:
                check_margin(margin)
                metrics = load_metric(metric) if metric else None
                examples, held_out = split_for_verdict(examples, held_out, recipe.seed)
            report, answers = adapt_model(
                request.model,
                lambda: request.learn(examples, held_out),
                examples,
                held_out,
                recipe,
                folder,
                load_in_4bit,
            )
        if control:
            with staged(control_folder(output), overwrite) as folder:
                _, theirs = adapt_model(
                    request.model,
                    lambda: request.learn(examples, held_out, VocabXConfig(method=CONTROL)),
                    examples, held_out, recipe, folder, load_in_4bit,
                )  # fmt: skip
            report.evaluation = compare(str(output), held_out, theirs, answers, metrics, margin, quote_examples)
    print(f"The {'' if epochs else 'untrained '}model and its report are in {output}", file=sys.stderr)
    if control:
        print(f"The control is in {control_folder(output)}", file=sys.stderr)
    print_result(report, as_json)
    if report.evaluation and report.evaluation["verdict"] == "worse":
        raise typer.Exit(1)


def _is_untrained(folder: Path) -> bool:
    from vocabx_hf.publish.card import folder_kind

    return folder_kind(folder) == "untrained"
