"""The models and the tasks that accuracy is measured on. The measures share no code with the product's."""

import gzip
import json
import random
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

MODELS = {
    "pythia": "EleutherAI/pythia-70m",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2_360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2_1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
# For the models that come without one.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
# SmolLM2's own template has no tools. This one writes calls as vLLM's `hermes` parser reads them.
TOOL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% if loop.first and tools %}{% for tool in tools %}{{ '\n' + tool.function | tojson }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}"
    """<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n"""
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The last examples of each training file. No run trains on them.
N_VALIDATION_EXAMPLES = 300
# For a run that trains on the start of a long file. 300 examples cannot show a difference of two points.
N_TUNING_EXAMPLES = 1_000
# Validation has only tools that training has too. With an argument renamed, a model must read the definition.
N_RENAMED_EXAMPLES = 120
NEW_NAMES = dict(
    re.findall(
        r"(\w+):(\w+)",
        "city:town departure_date:travel_day destination:target_place destination_city:arrival_town "
        "origin_city:home_town genre:style location:place origin:source date:day airlines:carrier "
        "passengers:travellers event_name:title pickup_city:rental_town event_type:kind area:district cuisine:food "
        "where_to:region account_type:wallet",
    )
)


def examples(corpora, task, split):
    """The `train`, `validation`, `renamed`, `tuning` or `test` examples of a task, as prompts and completions."""
    if split == "renamed":
        return list(islice(_with_an_argument_renamed(examples(corpora, task, "validation")), N_RENAMED_EXAMPLES))
    corpus = {"acts": "replies", "one_tool": "tool_calls"}.get(task, task)
    file = "test" if split == "test" else "train"
    with gzip.open(Path(corpora, corpus, f"{file}.jsonl.gz"), "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    if split == "train":
        rows = rows[:-N_VALIDATION_EXAMPLES]
        if task == "one_tool":  # So that validation has unseen functions too.
            withheld = sorted({call_of(row)["name"] for row in rows})[::3]
            rows = [row for row in rows if call_of(row)["name"] not in withheld]
    elif split == "validation":
        rows = rows[-N_VALIDATION_EXAMPLES:]
    elif split == "tuning":
        rows = rows[-N_TUNING_EXAMPLES:]
    if task == "one_tool":
        return [_with_one_tool(row) for row in rows]
    if "prompt" in rows[0]:
        return rows
    chats = [_turned_round(row["messages"]) if task == "acts" else row["messages"] for row in rows]
    return [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]


def _with_one_tool(example):
    """Offered only the tool that it calls, which makes the prompt much shorter."""
    name = call_of(example)["name"]
    return example | {"tools": [tool for tool in example["tools"] if tool["function"]["name"] == name]}


def _with_an_argument_renamed(calls):
    chance = random.Random(0)
    for example in calls:
        if names := [name for name in call_of(example)["arguments"] if name in NEW_NAMES]:
            name = chance.choice(names)
            yield json.loads(json.dumps(example).replace(f'"{name}"', f'"{NEW_NAMES[name]}"'))


def _turned_round(messages):
    """A reply as the prompt, and the dialogue acts that it expresses as the answer."""
    request, reply = (message["content"] for message in messages)
    acts = [dict(zip(("act", "slot", "value"), line.split(" ", 2), strict=False)) for line in request.split("\n")[1:]]
    return [{"role": "user", "content": reply}, {"role": "assistant", "content": json.dumps({"acts": acts})}]


def scores(task, example, answer, training):
    """One answer's score out of 100, by measure. `training` holds the examples that the model was trained on."""
    expected = example["completion"][0]
    if task == "replies":
        return {
            "copied values": 100 * _has_every_value(example, answer.text),
            "chrF": _chrf(answer.text, expected["content"]),
        }
    if task == "stress_causes":
        cause, reasoning = _grade(answer.text)
        right_cause, right_reasoning = _grade(expected["content"])
        return {"cause": 100 * (cause == right_cause), "chrF": _chrf(reasoning, right_reasoning)}
    if task in ("tool_calls", "one_tool"):
        call = call_of(example)
        is_seen = any(call_of(each)["name"] == call["name"] for each in training)
        is_right = answer.stopped and parsed_call(answer.text) == call
        return {f"arguments, {'seen' if is_seen else 'unseen'}": 100 * is_right}
    return {"exact match": 100 * (answer.stopped and answer.text.strip() == expected["content"].strip())}


def _chrf(text, reference):
    from sacrebleu import CHRF

    return CHRF().sentence_score(text, [reference]).score


def _has_every_value(example, text):
    """Whether the answer holds each of the prompt's values that the reference holds."""
    reference = example["completion"][0]["content"].lower()
    acts = [line.split(" ", 2) for line in example["prompt"][-1]["content"].lower().split("\n")[1:]]
    return all(act[2] in text.lower() for act in acts if len(act) == 3 and act[2] in reference)


def _grade(text):
    """(cause, reasoning), of an answer that may have been cut short."""
    found = re.match(r'\s*\{"cause": "([^"]*)", "reasoning": "(.*?)("\}\s*)?$', text, re.DOTALL)
    return (found[1], found[2]) if found else ("", "")


def call_of(example):
    return example["completion"][0]["tool_calls"][0]["function"]


def parsed_call(text):
    with suppress(ValueError):
        return json.loads(text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    return None
