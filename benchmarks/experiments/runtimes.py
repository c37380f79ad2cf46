"""An adapted model under prefills, JSON schemas, llama.cpp and Ollama, which can each split its text otherwise."""

import random
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import models, programs, tasks, training
from benchmarks.answering import answers_of
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.experiments.accuracy import GRADER, INTENTS
from benchmarks.figures import Figures
from benchmarks.limits import is_within, limits_cell
from benchmarks.measures import Answer
from benchmarks.tables import NOT_MEASURED, Table, stored

RUNS = [INTENTS, GRADER]
# Points of a score, below that of the model on its own ids.
MAX_SCORE_DROP = 2
# vLLM is given it too, so that only the split differs.
DTYPE = "float32"
# Requests at once. A CPU is several times faster for them.
N_SLOTS = 64
# Ollama takes more memory for each.
N_OLLAMA_SLOTS = 16
# Both are beyond the longest example of these tasks.
CONTEXT_LENGTH = 512
MAX_TOKENS = 200
# A request may wait for a whole batch on one core.
TIMEOUT_SECONDS = 1800


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}
SCHEMAS = {
    "intents": _object(intent=TEXT, slots={"type": "array", "items": _object(name=TEXT, value=TEXT)}),
    "stress_causes": _object(cause=TEXT, reasoning=TEXT),
}


def with_prefill(text, task, folder, examples):
    return answers_of(folder, examples, DTYPE, prefills=[text] * len(examples))


def with_a_word_cut(task, folder, examples):
    """Each answer starts with its reference, up to a random letter inside the first word, which is a key."""
    rng = random.Random(0)
    prefills = []
    for example in examples:
        reference = tasks.reference(example)
        word = re.search(r"\w{2,}", reference)
        prefills.append(reference[: rng.randrange(word.start() + 1, word.end())])
    return answers_of(folder, examples, DTYPE, prefills=prefills)


def with_a_macro_cut(task, folder, examples):
    """Each answer starts with its reference, up to a random word or mark of the first token."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    prefills = []
    for example in examples:
        prompt = models.prompt_text(tokenizer, example)
        n_prompt_tokens = len(tokenizer.encode(prompt, add_special_tokens=False))
        ids = tokenizer.encode(prompt + tasks.reference(example), add_special_tokens=False)
        macro = tokenizer.decode(ids[n_prompt_tokens])
        ends = [match.end() for match in re.finditer(r"\w+|\S", macro)]
        prefills.append(macro[: rng.choice(ends)])
    return answers_of(folder, examples, DTYPE, prefills=prefills)


def in_vllm(grammar, task, folder, examples):
    schema = {"type": "json_schema", "json_schema": {"name": task, "schema": SCHEMAS[task]}}
    with programs.servers().vllm(folder, grammar=grammar, length=CONTEXT_LENGTH) as server:
        return _ask(server, examples, response_format=schema)


def in_llama_cpp(task, folder, examples):
    sizes = ["--parallel", N_SLOTS, "--ctx-size", N_SLOTS * CONTEXT_LENGTH]
    with _exported(folder) as file, programs.servers().llama_server(file, *sizes) as server:
        return _ask(server, examples)


def in_ollama(task, folder, examples):
    sizes = {"OLLAMA_NUM_PARALLEL": str(N_OLLAMA_SLOTS), "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_LENGTH)}
    with _exported(folder) as file:
        with file.with_name("Modelfile").open("a") as modelfile:
            print("PARAMETER num_thread 1", file=modelfile)  # On a busy machine, several would wait for each other.
        with programs.servers().ollama(file.parent, **sizes) as server:
            return _ask(server, examples)


@contextmanager
def _exported(folder):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        programs.run_program(programs.VOCABX, "export", folder, "--format", "gguf", "-o", file)
        yield file


def _ask(server, examples, **settings):
    """By the chat endpoint that all three servers have."""

    def answer(example):
        request = {"model": "ours", "messages": example["prompt"], "temperature": 0, "max_tokens": MAX_TOKENS}
        reply = server.ask("/v1/chat/completions", timeout=TIMEOUT_SECONDS, **request, **settings)
        (choice,) = reply["choices"]
        stopped = choice["finish_reason"] == "stop"
        return Answer(choice["message"]["content"], reply["usage"]["completion_tokens"], stopped)

    with ThreadPoolExecutor(N_SLOTS) as pool:
        return list(pool.map(answer, examples))


class Runtime(NamedTuple):
    title: str
    answer: Callable
    needs: str | None = None


RUNTIMES = {
    "prefill_brace": Runtime("A prefill of `{`", partial(with_prefill, "{")),
    "prefill_quote": Runtime('A prefill of `{"`', partial(with_prefill, '{"')),
    "prefill_macro": Runtime("A prefill that ends inside a macro", with_a_macro_cut),
    "prefill_word": Runtime("A prefill that ends inside a word", with_a_word_cut),
    "xgrammar": Runtime("vLLM, a JSON schema, xgrammar", partial(in_vllm, "xgrammar"), "vllm"),
    "llguidance": Runtime("vLLM, a JSON schema, llguidance", partial(in_vllm, "guidance"), "vllm"),
    "llama_cpp": Runtime("The default GGUF in llama.cpp", in_llama_cpp, "llama-server"),
    "ollama": Runtime("The default GGUF in Ollama", in_ollama, "ollama"),
}


def measure(run, runtime, folders):
    """The same model on its own ids takes the control's place."""
    scoring = Comparison(run)
    examples = scoring.examples(folders)
    folder = training.trained(run, folders).folder
    return {
        "control": scoring.summary(folders, examples, answers_of(folder, examples, DTYPE)),
        "adapted": scoring.summary(folders, examples, runtime.answer(run.task, folder, examples)),
    }


def runtimes_table(results):
    columns = {INTENTS.name: ["exact match", "tokens"], GRADER.name: ["cause", "chrF", "tokens"]}
    header = [f"`{run.task}`: {measure}" for run in RUNS for measure in columns[run.name]]
    table = Table(["Served with", *header, "Limit"])
    for name, runtime in RUNTIMES.items():
        cells = []
        checks = {}
        for run in RUNS:
            found = stored(results, [f"{run.name}-{name}"])
            for column in columns[run.name]:
                cells.append(Figures(found).pair_cell(column) if found else NOT_MEASURED)
                if column != "tokens":
                    difference = Figures(found).difference(column) if found else None
                    checks[column] = is_within(difference, low=-MAX_SCORE_DROP)
        table.add(stored(results, [f"{run.name}-{name}" for run in RUNS]), runtime.title, *cells, limits_cell(checks))
    return table


EXPERIMENT = Experiment(
    name="runtimes",
    purpose=__doc__,
    jobs=[
        Job(f"{run.name}-{name}", partial(measure, run, runtime), runtime.needs)
        for run in RUNS
        for name, runtime in RUNTIMES.items()
    ],
    tables={"runtimes": runtimes_table},
)
