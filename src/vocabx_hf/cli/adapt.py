import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from vocabx_hf.cli import flags
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders import control_folder
from vocabx_hf.folders.guards import check_not_base, check_writable, set_beside, staged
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
    prompts: Annotated[
        str | None, typer.Option(help="A file of more prompts, such as logs, for the model to answer itself.")
    ] = None,
    report_to: Annotated[
        list[str] | None, typer.Option(help="Where the trainer logs, such as wandb or tensorboard; may repeat.")
    ] = None,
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
    if not epochs and (prompts or request.config.own_answers is True):
        raise VocabXError("With --epochs 0 there is no model to answer. Leave out --prompts and --own-answers.")
    if not control and (metric or quote_examples or margin != DEFAULT_MARGIN):
        raise VocabXError("--metric, --margin and --quote-examples are for the verdict. Add --control.")
    if control:
        if not epochs or request.config.method == CONTROL:
            raise VocabXError("With --epochs 0 or --method none, there is nothing to compare. Leave out --control.")
        check_not_base(control_folder(output), request.model)
    lora_rank = lora_rank or (16 if load_in_4bit else 0)
    recipe = FinetuneConfig(
        epochs, learning_rate, batch_size, max_length, lora_rank, request.config.seed, report_to or ()
    )
    with redirect_stdout(sys.stderr), staged(output, overwrite) as draft:
        examples, given = list(request.data), request.eval_data and list(request.eval_data)
        with needs_train_extra("`vocabx adapt`"):
            from vocabx_hf.corpus.seen import SeenPrompts
            from vocabx_hf.measure.evaluation import Judging
            from vocabx_hf.measure.generation import Cap
            from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
            from vocabx_hf.training.recipes.adapt import Job, adapt_model, checkpoint_folder
            from vocabx_hf.training.recipes.with_control import judge_against_control, would_displace_better
            from vocabx_hf.training.stages.answerer import identity_of
            from vocabx_hf.training.stages.plan import for_given_answers

        judging = Judging.of(metric, margin, quote_examples)
        if control and not given:
            examples, given = split_by_prompt(examples, recipe.seed)
        seen = SeenPrompts.load(request.model) | SeenPrompts.of(examples if given else (), request.renderer())
        held_out = HeldOut.of(given, seen, request.renderer()) if control else None
        plan = _plan(request, examples, given or (), prompts, output, judging, max_length) if epochs else None
        if control and not plan:  # A first stage finds a place of its own.
            check_writable(control_folder(output), overwrite)
        config = request.config.for_a_control() if plan else for_given_answers(request.config)
        learn = partial(request.learn, examples, given)

        settings = identity_of(request.model), request.config, request.chat_template, recipe, load_in_4bit, examples
        with checkpoint_folder(output, *settings, prompts) as checkpoints:
            job = Job(request.model, examples, recipe, load_in_4bit, request.config.disabled_steps, plan, checkpoints)
            if held_out and not plan:
                cap = Cap.of(request.base.tokenizer, held_out.turns)
                report, answers = adapt_model(job, partial(learn, config), draft, held_out.turns, cap)
                report.evaluation = judge_against_control(
                    job, learn, draft, answers, held_out, cap, judging, output, overwrite
                )
                print(f"The control is in {control_folder(output)}")
            else:  # A first stage is the control, and the trainer judges against it.
                unseen = [example for example in given or () if not seen.has_prompt(example)]
                report, _ = adapt_model(job, partial(learn, config), draft, unseen)
        place = set_beside(draft, output, "worse") if would_displace_better(report, output) else output

    print(f"The {'' if epochs else 'untrained '}model and its report are in {place}", file=sys.stderr)
    print_result(report, as_json)
    if report.is_worse:
        raise typer.Exit(1)


def _plan(
    request: flags.BuildRequest,
    examples: Sequence[Any],
    evaluation: Sequence[Any],
    prompts: str | None,
    output: Path,
    judging: Any,
    max_length: int,
) -> Any:
    """The `Plan` of a run in two stages, or None."""
    from vocabx_hf.training.stages.plan import MAX_ANSWERED, N_SAMPLED, Plan, read_prompts, takes_two_stages

    def learn(config: VocabXConfig, own: Any, measured: Any) -> Any:
        return replace(request, eval_data=None).learn(own, measured, config)

    request.learner()  # A bad option fails now.
    shuffled = random.Random(0).sample(examples, min(len(examples), MAX_ANSWERED))
    if not takes_two_stages(shuffled[:N_SAMPLED], request.base, request.config, bool(prompts)):
        return None
    asked = read_prompts(prompts, like=shuffled[:N_SAMPLED])
    return Plan(request.config, learn, request.base, shuffled, output, evaluation, asked, judging, max_length)
