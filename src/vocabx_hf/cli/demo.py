"""`vocabx demo`. Its data is function signatures from the running Python's standard library, each described in JSON.

The answers have all three kinds of text: structure, decisions (`kind`, `required`) and copies (`name`).
"""

import ast
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from vocabx_hf.cli.flags import AsJson, Output, Overwrite
from vocabx_hf.cli.printing import print_result, print_tokens
from vocabx_hf.errors import needs_train_extra
from vocabx_hf.folders import REPORT_FILE, TOKENS_FILE, control_folder
from vocabx_hf.folders.writing import check_not_base, check_writable, staged_output
from vocabx_hf.options import FinetuneConfig, VocabXConfig
from vocabx_hf.report import Report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The demo's 120 held-out examples can rule out a loss of this many points. The usual margin of 1 takes thousands.
_MARGIN = 10
# One at a time, as a reader would try them. The control takes a few seconds for each.
_N_TIMED = 6
_SYSTEM = "Describe the Python signature as JSON."
# Short signatures keep the answers short, and so the demo quick.
_MAX_PARAMETERS = 4
_MAX_LENGTH = 70


def demo(
    output: Output = Path("vocabx-demo"),
    model: Annotated[str, Option(help="A Hub id or a folder.")] = MODEL,
    rows: Annotated[int, Option(min=10, max=1_000, help="How many examples to train on.")] = 480,
    control: Annotated[bool, Option(help="Train a control too, into OUTPUT-control, and end in a verdict.")] = True,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a small model, with a new vocabulary, to describe Python signatures in JSON."""
    check_not_base(output, model)
    check_not_base(control_folder(output), model)
    if control:
        check_writable(control_folder(output), overwrite)
    with staged_output(output, overwrite) as draft, redirect_stdout(sys.stderr):
        with needs_train_extra("`vocabx demo`"):
            from vocabx_hf.training.recipes.adapt import Job, adapt_model
        from vocabx_hf.corpus.examples.shapes import parse_example
        from vocabx_hf.measure.evaluation import Judging
        from vocabx_hf.measure.generation import LengthLimit
        from vocabx_hf.measure.held_out import HeldOut
        from vocabx_hf.tokenizer.checks import split_text
        from vocabx_hf.tokenizer.loading import load_tokenizer
        from vocabx_hf.tokenizer.vocabulary import Vocabulary
        from vocabx_hf.training.recipes.adapt import judge_against_control
        from vocabx_hf.vocabulary.learner import BaseModel, Learner
        from vocabx_hf.vocabulary.trainer import learn_vocabulary

        n_held_out = max(rows // 4, 2)
        found = list(map(parse_example, signature_examples()))
        held_out, training = found[:n_held_out], found[n_held_out:][:rows]
        print(f"Fine-tuning {model} on {len(training)} signatures from the standard library.")
        base = load_tokenizer(model)

        def learn(config: VocabXConfig) -> Vocabulary:
            return learn_vocabulary(Learner(BaseModel.load(base), config), training, held_out)

        vocabulary = learn(VocabXConfig())
        job = Job(model, training, FinetuneConfig())
        limit = LengthLimit.of(base, held_out)
        new = vocabulary.tokenizer
        report, answers = adapt_model(job, lambda: vocabulary, draft, held_out, limit)
        if control:
            judged = HeldOut(held_out, range(len(held_out)))
            judge_against_control(job, learn, draft, answers, judged, limit, Judging(margin=_MARGIN), output, overwrite)
            report = _with_timing(draft, control_folder(output), held_out)
    if not as_json and report.quality:
        answer = answers[0]
        quality = report.quality
        print(f"\nA held-out request:\n{held_out[0].texts()[-2]}\n")
        print_tokens("The model's answer in the base vocabulary", split_text(base, answer.text))
        print_tokens("As the model wrote it", [new.decode([i]) for i in answer.ids[: len(answer.ids) - answer.stopped]])
        n_before = sum(len(base.tokenize(answer.text)) + 1 for answer in answers) / len(answers)
        n_after = quality["generated_tokens_per_answer"]
        print(
            f"\nOn {len(answers)} held-out examples: {quality['valid_json']:.0%} valid JSON, "
            f"{quality['exact_match']:.0%} exact match, {n_after:.1f} tokens an answer for the base's {n_before:.1f} "
            f"({1 - n_after / n_before:.0%} fewer)."
        )
    print_result(report, as_json)
    print(f"The model and its report are in {output}", file=sys.stderr)
    if report.is_worse:
        raise Exit(1)


def _with_timing(adapted: Path, control: Path, examples: list[Any]) -> Report:
    """The adapted folder's report, with a short run of `vocabx bench` added."""
    from vocabx_hf.measure.backends import Engine
    from vocabx_hf.measure.backends.local import TransformersBackend
    from vocabx_hf.measure.bench import Bench, make_cases
    from vocabx_hf.publish.rendering import update_report
    from vocabx_hf.tokenizer.loading import load_tokenizer

    engine = Engine()
    backends = {"control": TransformersBackend(str(control), engine)}
    backends["adapted"] = TransformersBackend(str(adapted), engine)
    cases = make_cases(examples, load_tokenizer(str(adapted)), None)
    bench = Bench(backends, cases, batch_size=1, n_requests=min(_N_TIMED, len(cases)), n_repeats=1)
    bench.run(fit_prices=False)
    report = Report.load(adapted / REPORT_FILE, adapted / TOKENS_FILE)
    report.add_serving(bench.summary(report, engine, None))
    update_report(report, adapted)
    return report


def signature_examples() -> list[dict[str, Any]]:
    """Chat examples in a fixed shuffled order. No two describe functions of the same name."""
    functions = {function.name: function for function in _functions()}
    examples = [_example(function) for _, function in sorted(functions.items())]
    examples = [example for example in examples if len(example["messages"][1]["content"]) <= _MAX_LENGTH]
    random.Random(0).shuffle(examples)
    return examples


def _functions() -> Iterator[ast.FunctionDef]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                arguments = node.args
                plain = not (arguments.posonlyargs or arguments.kwonlyargs or arguments.vararg or arguments.kwarg)
                if plain and 0 < len(_parameters(node)) <= _MAX_PARAMETERS:
                    yield node


def _parameters(function: ast.FunctionDef) -> list[dict[str, Any]]:
    arguments = function.args.args
    n_required = len(arguments) - len(function.args.defaults)
    return [
        {"name": argument.arg, "required": i < n_required}
        for i, argument in enumerate(arguments)
        if argument.arg not in ("self", "cls")
    ]


def _example(function: ast.FunctionDef) -> dict[str, Any]:
    kind = {"self": "method", "cls": "classmethod"}.get(function.args.args[0].arg, "function")
    description = {"function": function.name, "kind": kind, "parameters": _parameters(function)}
    turns = {
        "system": _SYSTEM,
        "user": f"def {function.name}({ast.unparse(function.args)})",
        "assistant": json.dumps(description),
    }
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
