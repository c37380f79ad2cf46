"""The commands that set an adapted model beside its control: `evaluate` and `bench`."""

import json
import math
import os
import sys
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from vocabx_hf.cli.flags import AsJson, DataReader, Margin, MetricName, QuoteExamples, takes_data_reader
from vocabx_hf.cli.printing import print_table, print_verdict
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.folders.writing import lock_output
from vocabx_hf.measure.backends import Engine, Workload
from vocabx_hf.options import DEFAULT_MARGIN
from vocabx_hf.progress import warn
from vocabx_hf.publish.tables import miscount_warning, serving_table
from vocabx_hf.report import PASSING, Report, sections
from vocabx_hf.report.forecast import ServingPrice

_IF_AN_ENGINE_FAILS = (
    "Both models are held at once. If memory ran out, lower --batch-size or --max-tokens, or serve each on a GPU of "
    "its own and give --url."
)


@takes_data_reader
def evaluate(
    reader: DataReader,
    adapted: Annotated[str, Option(help="The adapted folder. The verdict goes into its report.")],
    control: Annotated[str | None, Option(help="A plain fine-tune: a folder or a Hub id.")] = None,
    data: Annotated[str | None, Option(help="Examples with answers, that neither model trained on.")] = None,
    metric: MetricName = None,
    margin: Margin = DEFAULT_MARGIN,
    rejudge: Annotated[
        bool, Option("--rejudge", help="Judge the saved answers again, in place of --control and --data.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Replace a verdict that the folder holds on other data.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="In the control's tokens. Default: twice the longest reference.")
    ] = None,
    quote_examples: QuoteExamples = False,
    answers: Annotated[
        Path | None, Option(help="Where the answers are saved. Default: beside the adapted folder.")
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
        raise Exit(1)


@takes_data_reader
def bench(
    reader: DataReader,
    control: Annotated[str, Option(help="The control fine-tune: a folder, a Hub id, or its name on the server.")],
    adapted: Annotated[Path, Option(help="The adapted folder. The results go into its report.")],
    data: Annotated[str, Option(help="Examples with answers, that neither model trained on.")],
    backend: Annotated[str | None, Option(help="transformers (the default), vllm, or server with --url.")] = None,
    batch_size: Annotated[list[int] | None, Option(min=1, help="Requests at once; may repeat. Default: 1.")] = None,
    requests: Annotated[int, Option(min=1, help="Requests in each repeat.")] = 32,
    repeats: Annotated[int, Option(min=1)] = 3,
    price_per_hour: Annotated[float | None, Option(min=0, help="What the hardware costs.")] = None,
    requests_per_day: Annotated[int | None, Option(min=1, help="Your traffic, for the monthly saving.")] = None,
    training_hours: Annotated[
        float | None, Option(min=0, help="What the fine-tune took, if not the time in its report.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Default: well above each expected answer.")] = None,
    speculate: Annotated[bool, Option("--speculate", help="N-gram speculation, for both models.")] = False,
    prefix_caching: Annotated[bool, Option(help="For the vllm back end.")] = True,
    url: Annotated[str | None, Option(help="An OpenAI-compatible server. Its key is read from VOCABX_API_KEY.")] = None,
    control_url: Annotated[str | None, Option(help="The control's server, if it is another.")] = None,
    served_name: Annotated[str | None, Option(help="The adapted model's name on the server.")] = None,
    timeout: Annotated[float, Option(min=0.01, help="Seconds to wait for a server's answer.")] = 300,
    label: Annotated[str, Option(help="Keeps this run apart from others with its settings.")] = "",
    as_json: AsJson = False,
) -> None:
    """Measure time, cost and quality beside a control, and fit the prices of tokens."""
    from vocabx_hf.measure.backends.server import ServerBackend
    from vocabx_hf.measure.backends.worker import Worker
    from vocabx_hf.measure.bench import Bench, make_cases
    from vocabx_hf.publish.repair import current_report
    from vocabx_hf.tokenizer.loading import context_of, load_processor, tokenizer_of

    sizes = batch_size or [1]
    engine = replace(_engine(backend, url or control_url, speculate, prefix_caching, max(sizes)), label=label)
    if not adapted.is_dir():
        raise VocabXError(f"{adapted} is not a folder. Give --adapted the adapted model's.")
    report = current_report(str(adapted))
    price = _serving_price(price_per_hour, requests_per_day, training_hours, report)
    tokenizer = tokenizer_of(load_processor(str(adapted)))
    cases = make_cases(reader.read(data), tokenizer, max_tokens)
    n_sent = sum(repeats * size * math.ceil(requests / size) for size in sizes)
    workload = Workload([case.request for case in cases[:n_sent]], max(sizes))
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    is_baseline = _is_adapted(control)
    if is_baseline:
        warn("the folder's report is left as it was: both models are adapted, so neither is a control.")
    key = os.environ.get("VOCABX_API_KEY")
    results = []
    with ExitStack() as stack:
        stack.enter_context(lock_output(adapted))
        backends: dict[str, Any] = {}
        for role, name, address, flag in (
            ("control", control, control_url or url, "--control"),
            ("adapted", served_name or str(adapted), url or control_url, "--served-name"),
        ):
            if address:
                made: Any = ServerBackend(address, name, key, timeout, flag)
            else:
                made = Worker(name, engine, workload, _IF_AN_ENGINE_FAILS)
            backends[role] = stack.enter_context(closing(made))
        for size in sizes:
            run = Bench(backends, cases, size, requests, repeats, special if engine.backend == "server" else ())
            try:
                run.run(fit_prices=not speculate, context=context_of(str(adapted)))
            finally:
                if run.turns:
                    results.append(run.summary(report, engine, price))
                    _store(None if is_baseline else report, results[-1], adapted)
            # The next size goes on to examples that no cache has seen.
            n_used = len(run.turns) * size % len(cases)
            cases = cases[n_used:] + cases[:n_used]
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        for result in results:
            print_table(serving_table(result, "baseline" if is_baseline else "control"))


def _is_adapted(name: str) -> bool:
    """Only a folder can tell. Any other name may be one that a server alone knows."""
    from vocabx_hf.tokenizer.loading import load_tokenizer
    from vocabx_hf.tokenizer.manifest import is_adapted

    return Path(name, "tokenizer.json").is_file() and is_adapted(load_tokenizer(name))


def _engine(backend: str | None, url: str | None, speculate: bool, prefix_caching: bool, batch_size: int) -> Engine:
    backend = backend or ("server" if url else "transformers")
    if backend not in ("transformers", "vllm", "server") or (backend == "server") != bool(url):
        raise VocabXError("Give --backend transformers, --backend vllm, or a server's --url.")
    if speculate and backend == "server":
        raise VocabXError("A server's speculation is set when it starts. Leave out --speculate.")
    if speculate and backend == "transformers" and batch_size > 1:
        raise VocabXError("transformers speculates at batch size 1 only. Use that, or --backend vllm.")
    return Engine(backend, speculate, prefix_caching if backend == "vllm" else None)


def _serving_price(
    price: float | None, requests_per_day: int | None, hours: float | None, report: Report | None
) -> ServingPrice:
    if (requests_per_day or hours is not None) and not (price and requests_per_day):
        raise VocabXError("The saving in money needs both --requests-per-day and a --price-per-hour above 0.")
    if not all(math.isfinite(value or 0) for value in (price, hours)):
        raise VocabXError("--price-per-hour and --training-hours take finite numbers.")
    if hours is None and report and "training_seconds" in report.cost:
        hours = report.cost["training_seconds"] / 3600
    return ServingPrice(price, requests_per_day, hours)


def _store(report: Report | None, result: sections.Serving, folder: Path) -> None:
    from vocabx_hf.publish.rendering import update_report

    if report:
        report.add_serving(result)
        update_report(report, folder)
    if warning := miscount_warning(result):
        print(f"Warning: {warning}", file=sys.stderr)
    if report and not result["finished"]:
        print(f"The {result['data']} that had finished are kept in the report of {folder}.", file=sys.stderr)
