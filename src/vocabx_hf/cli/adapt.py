import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer

from vocabx_hf.cli import flags
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders import control_folder
from vocabx_hf.folders.guards import check_not_base, check_writable, set_beside, staged
from vocabx_hf.options import DEFAULT_MARGIN, FinetuneConfig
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
    with redirect_stdout(sys.stderr), staged(output, overwrite) as draft:
        examples, given = list(request.data), request.eval_data and list(request.eval_data)
        with needs_train_extra("`vocabx adapt`"):
            from vocabx_hf.corpus.seen import SeenPrompts
            from vocabx_hf.measure.evaluation import Judging
            from vocabx_hf.measure.generation import Cap
            from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
            from vocabx_hf.training.recipes.adapt import Job, adapt_model
            from vocabx_hf.training.recipes.with_control import judge_against_control, would_displace_better

        judging = Judging.of(metric, margin, quote_examples)
        if control and not given:
            examples, given = split_by_prompt(examples, recipe.seed)
        job = Job(request.model, examples, recipe, load_in_4bit)
        learn = partial(request.learn, examples, given)
        seen = SeenPrompts.load(request.model) | SeenPrompts.of(examples if given else (), request.renderer())
        if control:
            held_out = HeldOut.of(given, seen, request.renderer())
            cap = Cap.of(request.base.tokenizer, held_out.turns)
            report, answers = adapt_model(job, learn, draft, held_out.turns, cap)
            report.evaluation = judge_against_control(
                job, learn, draft, answers, held_out, cap, judging, output, overwrite
            )
        else:
            unseen = [example for example in given or () if not seen.has_prompt(example)]
            report, _ = adapt_model(job, learn, draft, unseen)
        place = set_beside(draft, output, "worse") if would_displace_better(report, output) else output

    print(f"The {'' if epochs else 'untrained '}model and its report are in {place}", file=sys.stderr)
    if control:
        print(f"The control is in {control_folder(output)}", file=sys.stderr)
    print_result(report, as_json)
    if report.is_worse:
        raise typer.Exit(1)
