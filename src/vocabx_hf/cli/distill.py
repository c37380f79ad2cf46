import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from vocabx_hf.cli import flags
from vocabx_hf.cli.printing import print_result
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders import work_folder
from vocabx_hf.folders.guards import check_writable, claimed, set_beside
from vocabx_hf.options import DEFAULT_MARGIN, FinetuneConfig, check_choice
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import PASSING


@flags.takes_build_request
def distill(
    request: flags.BuildRequest,
    output: flags.Output,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in one of the teacher's answers.")] = 512,
    samples: Annotated[int, typer.Option(min=0, help="More answers to sample from the teacher, for each prompt.")] = 0,
    margin: Annotated[
        float | None, typer.Option(min=0, help="Try smaller vocabularies until the loss is within this many points.")
    ] = None,
    attempts: Annotated[int, typer.Option(min=1, help="With --margin, the most vocabularies to train.")] = 3,
    metric: flags.MetricName = None,
    quote_examples: flags.QuoteExamples = False,
    epochs: flags.Epochs = 2,
    learning_rate: flags.LearningRate = None,
    batch_size: flags.BatchSize = FinetuneConfig.batch_size,
    max_length: flags.MaxLength = FinetuneConfig.max_length,
    lora_rank: flags.LoraRank = FinetuneConfig.lora_rank,
    plain_prompts: Annotated[
        bool, typer.Option("--plain-prompts", help="Ask a teacher that has a chat template without it.")
    ] = False,
    backend: Annotated[
        str | None, typer.Option(help="What the teacher answers on: transformers or vllm. Default: vllm if installed.")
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
    with claimed(output), redirect_stdout(sys.stderr):
        _move_earlier_work(output)
        check_writable(output, overwrite)
        with needs_train_extra("`vocabx distill`"):
            from vocabx_hf.measure.evaluation import Judging
            from vocabx_hf.training.recipes.distill import Conversion, Search, whole_teacher

        judging = Judging.of(metric, DEFAULT_MARGIN if margin is None else margin, quote_examples)
        request.model = whole_teacher(request.model, output)
        for source in filter(None, (request.data, request.eval_data)):
            source.prompts_alone = True
        examples, validation = list(request.data), request.eval_data and list(request.eval_data)
        request.eval_data, tokenizer = None, request.learner(config).model.tokenizer
        if tokenizer.chat_template and not plain_prompts:
            _check_not_bare(examples, request.renderer().marker)

        plan = Conversion(config, recipe, samples, max_new_tokens, 1 if margin is None else attempts, judging, backend)
        search = Search(request.model, request.base, lambda each, data: request.learn(data, config=each), plan, output)
        report, place = search.run(examples, validation)

    print_result(report, as_json)
    print(f"The model and its report are in {place}", file=sys.stderr)
    if margin is not None and report.evaluation and report.evaluation["verdict"] not in PASSING:
        print(f"No vocabulary passed at a margin of {margin:g}. That folder holds the best.", file=sys.stderr)
        raise typer.Exit(1)
    if report.is_worse:
        raise typer.Exit(1)


def _move_earlier_work(output: Path) -> None:
    """Earlier releases kept the teacher's answers inside the model's folder, where they would be published."""
    if (output / "vocabx_distill").is_dir():
        work_folder(output).mkdir(exist_ok=True)
        set_beside(output / "vocabx_distill", work_folder(output) / "earlier", "work")


def _check_not_bare(examples: Sequence[Any], marker: re.Pattern[str]) -> None:
    """Prompts with no answers do not show whether the teacher was trained through its chat template."""
    from vocabx_hf.corpus.examples.example import Pair

    pairs = [example for example in examples if isinstance(example, Pair)]
    if pairs and not any(pair.has_answer or marker.search(pair.prompt) for pair in pairs):
        raise VocabXError(
            "The prompts are plain text, and the teacher has a chat template. Give --chat to ask it through that, or "
            "--plain-prompts if it was fine-tuned on such prompts as they are."
        )
