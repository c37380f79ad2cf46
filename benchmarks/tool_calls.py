"""Score a model's tool calls against the control's, and see whether vLLM's `hermes` parser gives those that it wrote.

    python benchmarks/tool_calls.py [CORPORA MODELS]    run what is missing, then print the tables

It needs, in VOCABX_VLLM_PYTHON, the Python of an environment that has vLLM.
"""

import json
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tasks
from common import HERE, print_table
from runs import HEADER, Run, comparison, finish_chosen, saving

sys.path.append(str(HERE.parent / "tests"))

SCORED = Run("smollm2", "tool_calls", 1200, 1, 3e-4, n_tests=500)
SPLITS = {"As they are": "validation", "One argument renamed": "renamed"}
# A short run is enough to write calls for the parser.
RUN = Run("smollm2", "one_tool", 300, 1, 3e-4, n_tests=300)
N_REQUESTS, N_SLOTS, CONTEXT, MAX_TOKENS = 100, 32, 1024, 128


def loaded(name, arguments):
    """Arguments that are no JSON stay text, and so equal no call."""
    try:
        return {"name": name, "arguments": json.loads(arguments)}
    except ValueError:
        return {"name": name, "arguments": arguments}


def whole(server, asked):
    """The ids that the model wrote, and the parser's calls."""
    (choice,) = server.ask("/v1/chat/completions", **asked)["choices"]
    calls = [each["function"] for each in choice["message"].get("tool_calls") or ()]
    return choice["token_ids"], [loaded(call["name"], call["arguments"]) for call in calls]


def streamed(server, asked):
    ids, calls = [], defaultdict(lambda: {"name": "", "arguments": ""})
    for choice in server.streamed(**asked):
        ids += choice.get("token_ids") or ()
        for part in choice["delta"].get("tool_calls") or ():
            for key in ("name", "arguments"):
                calls[part["index"]][key] += part["function"].get(key) or ""
    return ids, [loaded(**call) for call in calls.values()]


def outcome(server, tokenizer, base, ask, example):
    """Each reply is compared with its own ids, since batching can change a close choice between two requests."""
    asked = {"model": "ours", "messages": example["prompt"], "tools": example["tools"], "temperature": 0}
    ids, calls = ask(server, asked | {"max_tokens": MAX_TOKENS, "return_token_ids": True, "timeout": 1800})
    text = tokenizer.decode(ids, skip_special_tokens=True)
    held = tasks.parsed_call(text)
    if held and calls != [held]:
        print(f"{text!r} was parsed as {calls}", file=sys.stderr)
    return Counter(
        answers=1,
        calls=bool(held),
        same=bool(held) and calls == [held],
        right=calls == [tasks.call_of(example)],
        tokens=len(ids),
        base_tokens=len(base.tokenize(text)) + 1,
    )


def measure(corpora, models):
    from servers import vllm
    from transformers import AutoTokenizer

    folder, examples = RUN.trained(corpora, models), tasks.examples(corpora, RUN.task, "test")[:N_REQUESTS]
    tokenizers = AutoTokenizer.from_pretrained(folder), RUN.base_tokenizer()
    parser = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with vllm(folder, *parser, length=CONTEXT) as server, ThreadPoolExecutor(N_SLOTS) as pool:
        return {
            ask.__name__: sum(pool.map(partial(outcome, server, *tokenizers, ask), examples), Counter())
            for ask in (whole, streamed)
        }


def accuracy_rows():
    for name, split in SPLITS.items():
        pair = SCORED.its_control.result(split), SCORED.result(split)
        for cells in comparison([pair] if all(pair) else []):
            yield name, *cells[1:]


def parser_rows():
    result = RUN.result("test", ["hermes"]) or {}
    for way, found in result.get("ways", {}).items():
        counts = (found.get(name, 0) for name in ("answers", "calls", "same", "right"))
        yield way.capitalize(), *counts, f"{saving(found):.0%}"


if __name__ == "__main__":
    finish_chosen([(run, split) for run in (SCORED.its_control, SCORED) for split in SPLITS.values()])
    print_table(["Validation examples", *HEADER[1:]], accuracy_rows())
    if sys.argv[1:] and (RUN.result("test", ["hermes"]) or {}).get("key") != (key := RUN.key(sys.argv[1])):
        RUN.path("test", ["hermes"]).write_text(json.dumps({"ways": measure(*sys.argv[1:]), "key": key}, indent=1))
    print_table(["Reply", "Answers", "Hold a call", "Parsed the same", "Right", "Fewer tokens"], parser_rows())
