"""The commands that train a model: `adapt`, `distill` and `sft`."""

import random
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option

from vocabx_hf.cli import flags
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders import control_folder, work_folder
from vocabx_hf.folders.writing import check_not_base, check_writable, lock_output, set_beside, staged_output
from vocabx_hf.options import DEFAULT_MARGIN, FinetuneConfig, VocabXConfig, check_choice
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import PASSING


@flags.takes_build_request
def adapt(
    request: flags.BuildRequest,
    output: flags.Output,
    epochs: Annotated[float, Option(min=0, help="0 swaps the vocabulary and does not train.")] = FinetuneConfig.epochs,
    learning_rate: flags.LearningRate = None,
    batch_size: flags.BatchSize = FinetuneConfig.batch_size,
    max_length: flags.MaxLength = FinetuneConfig.max_length,
    lora_rank: flags.LoraRank = FinetuneConfig.lora_rank,
    load_in_4bit: Annotated[
        bool, Option("--load-in-4bit", help="Train with QLoRA, at rank 16 unless --lora-rank says otherwise.")
    ] = False,
    control: Annotated[
        bool, Option("--control", help="Train a control too, into OUTPUT-control, and end in a verdict.")
    ] = False,
    prompts: Annotated[
        str | None, Option(help="A file of more prompts, such as logs, for the model to answer itself.")
    ] = None,
    report_to: Annotated[
        list[str] | None, Option(help="Where the trainer logs, such as wandb or tensorboard; may repeat.")
    ] = None,
    metric: flags.MetricName = None,
    margin: flags.Margin = DEFAULT_MARGIN,
    quote_examples: flags.QuoteExamples = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Build the vocabulary, swap it in, fine-tune, verify and report. With --eval-data, measure quality too."""
    check_not_base(output, request.model)
    request.may_be_adapted = True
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
    with redirect_stdout(sys.stderr), staged_output(output, overwrite) as draft:
        examples = list(request.data)
        validation = request.eval_data and list(request.eval_data)
        with needs_train_extra("`vocabx adapt`"):
            from vocabx_hf.corpus.seen import SeenPrompts
            from vocabx_hf.measure.evaluation import Judging
            from vocabx_hf.measure.generation import LengthLimit
            from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
            from vocabx_hf.training.recipes.adapt import (
                Job,
                adapt_model,
                checkpoint_folder,
                judge_against_control,
                would_displace_better,
            )
            from vocabx_hf.training.stages.answerer import identity_of
            from vocabx_hf.training.stages.plan import for_given_answers

        judging = Judging.of(metric, margin, quote_examples)
        if control and not validation:
            examples, validation = split_by_prompt(examples, recipe.seed)
        seen = SeenPrompts.load(request.model) | SeenPrompts.of(examples if validation else (), request.renderer())
        held_out = HeldOut.of(validation, seen, request.renderer()) if control else None
        plan = _plan(request, examples, validation or (), prompts, output, judging, max_length) if epochs else None
        if control and not plan:  # A first stage finds a place of its own.
            check_writable(control_folder(output), overwrite)
        config = request.config.for_a_control() if plan else for_given_answers(request.config, examples, request.base)
        learn = partial(request.learn, examples, validation)

        settings = identity_of(request.model), request.config, request.chat_template, recipe, load_in_4bit, examples
        with checkpoint_folder(output, *settings, prompts) as checkpoints:
            job = Job(request.model, examples, recipe, load_in_4bit, request.config.disabled_steps, plan, checkpoints)
            if held_out and not plan:
                limit = LengthLimit.of(request.base.tokenizer, held_out.turns)
                report, answers = adapt_model(job, partial(learn, config), draft, held_out.turns, limit)
                report.evaluation = judge_against_control(
                    job, learn, draft, answers, held_out, limit, judging, output, overwrite
                )
                print(f"The control is in {control_folder(output)}")
            else:  # A first stage is the control, and the trainer judges against it.
                unseen = [example for example in validation or () if not seen.has_prompt(example)]
                report, _ = adapt_model(job, partial(learn, config), draft, unseen)
        place = set_beside(draft, output, "worse") if would_displace_better(report, output) else output

    print(f"The {'' if epochs else 'untrained '}model and its report are in {place}", file=sys.stderr)
    print_result(report, as_json)
    if report.is_worse:
        raise Exit(1)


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

    request.learner()  # A bad option fails now.
    shuffled = random.Random(0).sample(examples, min(len(examples), MAX_ANSWERED))
    if not takes_two_stages(shuffled[:N_SAMPLED], request.base, request.config, bool(prompts)):
        return None
    asked = read_prompts(prompts, like=shuffled[:N_SAMPLED])
    learn = partial(_learn, request)
    return Plan(request.config, learn, request.base, shuffled, output, evaluation, asked, judging, max_length)


def _learn(request: flags.BuildRequest, config: VocabXConfig, own: Any, measured: Any) -> Any:
    return replace(request, eval_data=None).learn(own, measured, config)


@flags.takes_build_request
def distill(
    request: flags.BuildRequest,
    output: flags.Output,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in one of the teacher's answers.")] = 512,
    samples: Annotated[int, Option(min=0, help="More answers to sample from the teacher, for each prompt.")] = 0,
    margin: Annotated[
        float | None, Option(min=0, help="Try smaller vocabularies until the loss is within this many points.")
    ] = None,
    attempts: Annotated[int, Option(min=1, help="With --margin, the most vocabularies to train.")] = 3,
    metric: flags.MetricName = None,
    quote_examples: flags.QuoteExamples = False,
    epochs: Annotated[float, Option(min=0, help="Passes over the data.")] = 2,
    learning_rate: flags.LearningRate = None,
    batch_size: flags.BatchSize = FinetuneConfig.batch_size,
    max_length: flags.MaxLength = FinetuneConfig.max_length,
    lora_rank: flags.LoraRank = FinetuneConfig.lora_rank,
    plain_prompts: Annotated[
        bool, Option("--plain-prompts", help="Ask a teacher that has a chat template without it.")
    ] = False,
    backend: Annotated[
        str | None,
        Option(help="What the teacher answers on: transformers or vllm. Default: vllm for many prompts, if it runs."),
    ] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Convert a model that is already fine-tuned, by training it on its own answers. Prompts alone will do."""
    if Path(request.model).exists() and output.resolve().is_relative_to(Path(request.model).resolve()):
        raise VocabXError(f"{output} is the teacher's own folder, or lies in it. Choose another output folder.")
    if not epochs or request.config.method == CONTROL or request.config.own_answers is False:
        raise VocabXError(
            "With --epochs 0, --method none or --own-answers false, nothing would be converted. Leave it out."
        )
    if backend is not None:
        check_choice("backend", backend, ("transformers", "vllm"))
    config = request.config.for_a_teacher()
    recipe = FinetuneConfig(epochs, learning_rate, batch_size, max_length, lora_rank, config.seed)
    with lock_output(output), redirect_stdout(sys.stderr):
        _move_earlier_work(output)
        check_writable(output, overwrite)
        with needs_train_extra("`vocabx distill`"):
            from vocabx_hf.measure.evaluation import Judging
            from vocabx_hf.training.recipes.distill import distill_model, whole_teacher
            from vocabx_hf.training.stages.plan import Plan

        judging = Judging.of(metric, DEFAULT_MARGIN if margin is None else margin, quote_examples)
        for source in filter(None, (request.data, request.eval_data)):
            source.prompts_alone = True
        examples = list(request.data)
        request.model = whole_teacher(request.model, output, any(example.images for example in examples))
        tokenizer = request.learner(config).model.tokenizer
        if tokenizer.chat_template and not plain_prompts:
            _check_not_bare(examples, request.renderer().marker)

        plan = Plan(
            config,
            partial(_learn, request),
            request.base,
            [example for example in examples if example.has_answer],
            output,
            evaluation=list(request.eval_data or ()),
            prompts=[example.unanswered() for example in examples if example.awaits_answer],
            judging=judging,
            teacher=request.model,
            max_new_tokens=max_new_tokens,
            n_samples=samples,
            max_judged=None,
        )
        n_attempts = 1 if margin is None or config.vocabulary else attempts
        report, place = distill_model(plan, recipe, n_attempts, backend)

    print_result(report, as_json)
    print(f"The model and its report are in {place}", file=sys.stderr)
    if margin is not None and report.evaluation and report.evaluation["verdict"] not in PASSING:
        print(f"No vocabulary passed at a margin of {margin:g}. That folder holds the best.", file=sys.stderr)
        raise Exit(1)
    if report.is_worse:
        raise Exit(1)


def _move_earlier_work(output: Path) -> None:
    """Earlier releases kept the teacher's answers inside the model's folder, where they would be published."""
    if (output / "vocabx_distill").is_dir():
        work_folder(output).mkdir(exist_ok=True)
        set_beside(output / "vocabx_distill", work_folder(output) / "earlier", "work")


def _check_not_bare(examples: Sequence[Any], marker: re.Pattern[str]) -> None:
    """Prompts with no answers do not show whether the teacher was trained through its chat template."""
    from vocabx_hf.corpus.examples import Pair

    pairs = [example for example in examples if isinstance(example, Pair)]
    if pairs and not any(pair.has_answer or marker.search(pair.prompt) for pair in pairs):
        raise VocabXError(
            "The prompts are plain text, and the teacher has a chat template. Give --chat to ask it through that, or "
            "--plain-prompts if it was fine-tuned on such prompts as they are."
        )


def sft(context: Context) -> None:
    """Run a `trl sft` command line or YAML file, with the callback added."""
    with needs_train_extra("`vocabx sft`"):
        from vocabx_hf.training.recipes.sft_script import launch

    launch(context.args)
