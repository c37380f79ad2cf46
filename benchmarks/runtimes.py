"""Score a trained model under the splits that prefills, JSON schemas and other runtimes give it.

    python benchmarks/runtimes.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the table

The arguments are those of accuracy.py. It needs what `make test-llama-cpp` does, and in VOCABX_VLLM_PYTHON the Python
of an environment that has vLLM.
"""

import json
import random
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tasks
from common import HERE, VOCABX, print_table, timed
from runs import Run, chosen, comparison, max_characters, prompt_text, summary

sys.path.append(str(HERE.parent / "tests"))

RUNS = [Run("smollm2", "intents", 1600, 3, 3e-4), Run("smollm2", "stress_causes", 2400, 1, 3e-4)]
N_SLOTS, CONTEXT, MAX_TOKENS = 64, 512, 200


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}
SCHEMAS = {
    "intents": _object(intent=TEXT, slots={"type": "array", "items": _object(name=TEXT, value=TEXT)}),
    "stress_causes": _object(cause=TEXT, reasoning=TEXT),
}


def in_transformers(run, folder, examples, strips=False, prefill=lambda *_: ""):
    import decoding
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from vocabx_hf.tokenizer.pieces import without_macros

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer, chance = AutoTokenizer.from_pretrained(folder), random.Random(0)
    encoder = without_macros(tokenizer, whole_words=False) if strips else tokenizer.backend_tokenizer
    starts = [prefill(tokenizer, example, chance) for example in examples]
    texts = [prompt_text(tokenizer, example) + start for example, start in zip(examples, starts, strict=True)]
    prompts = [encoder.encode(text, add_special_tokens=False).ids for text in texts]
    answers = decoding.answers(model, tokenizer, prompts, max_characters(examples))
    return [answer._replace(text=start + answer.text) for start, answer in zip(starts, answers, strict=True)]


def cut_first_macro(tokenizer, example, chance):
    """The reference up to a random word or mark of its first token."""
    prompt = prompt_text(tokenizer, example)
    ids = tokenizer.encode(prompt + example["completion"][0]["content"], add_special_tokens=False)
    macro = tokenizer.decode(ids[len(tokenizer.encode(prompt, add_special_tokens=False))])
    return macro[: chance.choice([match.end() for match in re.finditer(r"\w+|\S", macro)])]


def through(server, examples, **settings):
    """By the chat endpoint that all three servers have."""
    from decoding import Answer

    def answer(example):
        asked = {"model": "ours", "messages": example["prompt"], "temperature": 0, "max_tokens": MAX_TOKENS}
        reply = server.ask("/v1/chat/completions", timeout=1800, **asked, **settings)
        (choice,) = reply["choices"]
        stopped = choice["finish_reason"] == "stop"
        return Answer(choice["message"]["content"], reply["usage"]["completion_tokens"], stopped)

    with ThreadPoolExecutor(N_SLOTS) as pool:
        return list(pool.map(answer, examples))


def in_vllm(run, folder, examples, grammar):
    from servers import vllm

    schema = {"type": "json_schema", "json_schema": {"name": run.task, "schema": SCHEMAS[run.task]}}
    with vllm(folder, grammar=grammar, length=CONTEXT) as server:
        return through(server, examples, response_format=schema)


@contextmanager
def exported(folder, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        timed(VOCABX, "export", folder, "--format", "gguf", "-o", file := Path(scratch, "model.gguf"), *flags)
        yield file


@contextmanager
def serving(folder, *flags, n_slots=N_SLOTS):
    """A llama-server that has the folder's export, under the folder's name."""
    from servers import llama_server

    sizes = "--parallel", n_slots, "--ctx-size", N_SLOTS * CONTEXT
    with exported(folder, *flags) as file, llama_server(file, "--alias", folder, *sizes) as server:
        yield server


def in_llama_cpp(run, folder, examples):
    with serving(folder) as server:
        return through(server, examples)


def in_ollama(run, folder, examples):
    from servers import ollama

    slots = {"OLLAMA_NUM_PARALLEL": str(N_SLOTS // 4), "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    with exported(folder) as file:
        with file.with_name("Modelfile").open("a") as modelfile:
            print("PARAMETER num_thread 1", file=modelfile)  # On a busy machine, several would wait for each other.
        with ollama(file.parent, **slots) as server:
            return through(server, examples)


# The baseline is stored apart from accuracy.py's result, so that running that again cannot pair two different models.
OWN_IDS = "own_ids"
WAYS = {
    OWN_IDS: ("The model's own ids", in_transformers),
    "stripped": ("Prompts without macros", partial(in_transformers, strips=True)),
    "brace": ("A prefill of `{`", partial(in_transformers, prefill=lambda *_: "{")),
    "quote": ('A prefill of `{"`', partial(in_transformers, prefill=lambda *_: '{"')),
    "cut": ("A prefill cut in the first macro", partial(in_transformers, prefill=cut_first_macro)),
    "xgrammar": ("vLLM, a JSON schema, xgrammar", partial(in_vllm, grammar="xgrammar")),
    "llguidance": ("vLLM, a JSON schema, llguidance", partial(in_vllm, grammar="guidance")),
    "llama_cpp": ("Our default GGUF in llama.cpp", in_llama_cpp),
    "ollama": ("Our default GGUF in Ollama", in_ollama),
}


def finish(run, way, corpora, models):
    key = run.key(corpora)
    if (run.result("test", [way]) or {}).get("key") == key:
        return
    folder, examples = run.trained(corpora, models), tasks.examples(corpora, run.task, "test")
    answers = WAYS[way][1](run, folder, examples)
    folder.with_name(f"{folder.name}-{way}.answers.json").write_text(json.dumps(answers, indent=1))
    result = summary(run.task, examples, answers, run.base_tokenizer(), [])
    result |= json.loads((folder / "seconds.json").read_text())
    run.path("test", [way]).write_text(json.dumps({**result, "key": key}, indent=1) + "\n")


def rows():
    for run in RUNS:
        for way, (name, _) in WAYS.items():
            if way == OWN_IDS:
                continue
            pair = run.result("test", [OWN_IDS]), run.result("test", [way])
            for measure, own, served, difference, _, _, unstopped in comparison([pair]) if all(pair) else ():
                tokens = " and ".join(f"{each['tokens'] / each['stopped']:.1f}" for each in pair)
                yield f"`{run.task}`", name, measure, own, served, difference, tokens, unstopped


if __name__ == "__main__":
    for run in filter(chosen, RUNS):
        for way in WAYS:
            finish(run, way, *sys.argv[1:3])
    header = ["Task", "Served as", "Measure", "Own ids", "So served", "Difference, 95% interval", "Tokens"]
    print_table([*header, "Do not stop"], rows())
