"""The time that a control and an adapted model take in vLLM, with and without suffix decoding.

The four engines, a process each, take turns on the same requests, so that a change in the machine's speed falls on all.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

from benchmarks import splits, training, vllm_engine
from benchmarks.experiment import Experiment, Job
from benchmarks.experiments.accuracy import GRADER, INTENTS
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

RUNS = [replace(GRADER, seed=1), INTENTS, Run("smollm2", "sql", 2552, 1, 3e-4)]
ENGINES = {
    "control": "Control",
    "control drafting": "Control, drafting",
    "adapted": "Adapted",
    "adapted drafting": "Adapted, drafting",
}
BATCH_SIZES = (1, 16)
# One batch of the larger size.
N_REQUESTS_A_TURN = 16
# About a hundred requests for each batch size.
N_TURNS = 7
# The drafter starts with these training answers, as on a server that has run for a while.
N_EARLIER_ANSWERS = 1600
# (the most tokens drafted for each one matched, a draft's least probability). The first is vLLM's default.
DRAFTER_SETTINGS = ((1, 0.1), (4, 0.1), (4, 0.5))


def measure(run, folders):
    control, adapted = training.trained_pair(run, folders)
    earlier = splits.training_examples(folders, run.task)[:N_EARLIER_ANSWERS]
    validation = splits.held_out_examples(folders, run.task, "validation", run.n_examples)
    # No request comes twice, since a drafter would remember its answer.
    requests = iter(splits.held_out_examples(folders, run.task, "test", run.n_examples))

    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in ENGINES}

        def call(name, function, *arguments):
            return processes[name].submit(function, *arguments).result()

        for name in ENGINES:
            model = control if "control" in name else adapted
            call(name, vllm_engine.load, model.folder, "drafting" in name, max(BATCH_SIZES))
        return {str(size): _take_turns(call, size, earlier, validation, requests) for size in BATCH_SIZES}


def _take_turns(call, batch_size, earlier, validation, requests):
    settings = {}
    for name in ENGINES:
        call(name, vllm_engine.timed, validation[-2:], batch_size)  # To warm up.
        if "drafting" in name:
            tuning = validation[:N_REQUESTS_A_TURN]
            settings[name] = call(name, vllm_engine.tune_drafter, DRAFTER_SETTINGS, earlier, tuning, batch_size)

    totals = {name: Counter() for name in ENGINES}
    for _ in range(N_TURNS):
        examples = [next(requests) for _ in range(N_REQUESTS_A_TURN)]
        for name in ENGINES:
            totals[name].update(call(name, vllm_engine.timed, examples, batch_size))
    return {name: {**totals[name], "setting": settings.get(name)} for name in ENGINES}


def serving_table(results):
    table = Table(["Task", "Batch", *ENGINES.values(), "Time saved", "Time saved, both drafting", "CPU"])
    for run in RUNS:
        for result in stored(results, [run.name]):
            for batch_size, totals in result.values.items():
                ms = {name: totals[name]["ms"] / totals[name]["requests"] for name in ENGINES}
                plain = 1 - ms["adapted"] / ms["control"]
                drafting = 1 - ms["adapted drafting"] / ms["control drafting"]
                cells = [*(f"{each:,.0f}" for each in ms.values()), f"{plain:.0%}", f"{drafting:.0%}"]
                table.add([result], f"`{run.task}`", batch_size, *cells, result.machine)
    return table


EXPERIMENT = Experiment(
    name="serving",
    purpose=__doc__,
    jobs=[Job(run.name, partial(measure, run), needs="arctic_inference") for run in RUNS],
    tables={"serving": serving_table},
)
