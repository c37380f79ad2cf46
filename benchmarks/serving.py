"""Run `vocabx bench` on a trained pair, and print the tables.

    python benchmarks/serving.py [CORPORA TASK CONTROL ADAPTED BACKEND]    run what is missing, then print the tables

BACKEND is `transformers`, `vllm` or `llama.cpp`. Run it in an environment that has the back end; for llama.cpp, with
llama-server on PATH or named in LLAMA_SERVER.
"""

import json
import sys
from contextlib import ExitStack
from functools import partial

from common import HERE, VOCABX, print_table, splits, stored, timed
from runtimes import serving

N_REPEATS, N_REQUESTS = 3, {"transformers": 4, "vllm": 34, "llama.cpp": 34}


def measure(corpora, task, control, adapted, backend):
    train, test = splits(corpora, task)
    command = [VOCABX, "bench", "--control", control, "--adapted", adapted, "--data", test, "--json"]
    command += ["--batch-size", 1, "--batch-size", 16, "--requests", N_REQUESTS[backend], "--repeats", N_REPEATS]
    with ExitStack() as stack:
        if backend == "llama.cpp":
            for flag, folder in (("--control-url", control), ("--url", adapted)):
                server = serving(folder, "--dtype", "q8_0", "--data", train, "--allow-mismatch", n_slots=16)
                command += [flag, stack.enter_context(server).url]
        else:
            command += ["--backend", backend]
        return json.loads(timed(*command)[0])


def runs():
    for name, found in sorted(json.loads((HERE / "results" / "serving.json").read_text()).items()):
        yield from (("`{}`, {}".format(*name.split()), run) for run in found)


def times():
    for name, run in runs():
        cells = (f"{1000 * run[side]['seconds_per_request']['median']:,.0f}" for side in ("control", "adapted"))
        saved = "{median:.1%} ({min:.1%} to {max:.1%})".format(**run["time_saved"]) if run["time_saved"] else ""
        exact = " and ".join(f"{100 * run[side]['quality']['exact_match']:.1f}" for side in ("control", "adapted"))
        yield name, run["batch_size"], sum(run["adapted"]["outcomes"].values()), *cells, saved, exact


def prices():
    for name, run in runs():
        if fit := run["prices"]:
            cached = run["seconds_per"]["cached_prompt_token"] / run["seconds_per"]["prompt_token"]
            head = f"{1000 * fit['head_row']:.3f}" if fit.get("head_row") else ""
            estimate = f"{run['estimated_time_saved']:.1%}"
            yield name, run["batch_size"], f"{fit['assistant']:.1f}", f"{cached:.2f}", head, estimate


if __name__ == "__main__":
    if given := sys.argv[1:]:
        stored("serving", f"{given[1]} {given[4]}", partial(measure, *given))
    print_table(["Task, back end", "Batch", "Requests", "Control", "Ours", "Time saved", "Exact match"], times())
    print_table(
        ["Task, back end", "Batch", "Answer token", "Cached token", "1,000 rows of head", "Estimated saving"], prices()
    )
