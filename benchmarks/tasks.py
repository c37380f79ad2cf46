"""Each task's own score for an answer. None of it shares code with the product."""

import json
import math
import re

NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
# The references give a third as 0.33 or as 0.3333333333333333.
NUMBER_TOLERANCE = 0.005
# It also matches a grade that was cut short.
GRADE = re.compile(r'\s*\{"cause": "(?P<cause>[^"]*)", "reasoning": "(?P<reasoning>.*?)("\}\s*)?$', re.DOTALL)


def correctness(task, example, answer, trained_functions):
    """Whether the answer is right, by measure. The first measure is the task's score."""
    expected = reference(example)
    if task == "replies":
        return {"copied values": _has_every_value(example, answer.text)}
    if task == "stress_causes":
        grade = GRADE.match(answer.text)
        return {"cause": bool(grade) and grade["cause"] == json.loads(expected)["cause"]}
    if task == "word_problems":
        return {"final number": answer.stopped and _has_same_final_number(answer.text, expected)}
    if task == "tool_calls":
        call = call_of(example)
        is_right = answer.stopped and parsed_json(answer.text) == call
        if call["name"] in trained_functions:
            return {"right calls": is_right}
        return {"right calls": is_right, "unseen tools": is_right}
    return {"exact match": answer.stopped and answer.text.strip() == expected.strip()}


def reference(example):
    """The answer that the data gives, as a model would write it."""
    message = example["completion"][0]
    if message.get("tool_calls"):
        return f"<tool_call>\n{json.dumps(call_of(example), ensure_ascii=False)}\n</tool_call>"
    return message["content"]


def wording(task, text):
    """The part of an answer whose writing is judged: a grader's reasoning, and otherwise all of it."""
    grade = GRADE.match(text) if task == "stress_causes" else None
    return grade["reasoning"] if grade else text


def call_of(example):
    return example["completion"][0]["tool_calls"][0]["function"]


def called_functions(examples):
    return {call_of(example)["name"] for example in examples if example["completion"][0].get("tool_calls")}


def final_number(text):
    """The number that follows the last "answer is", or else the last number of all. None if there is none."""
    _, phrase, ending = text.rpartition("answer is")
    numbers = re.findall(rf"-?{NUMBER}", ending)
    if not numbers:
        return None
    number = numbers[0] if phrase else numbers[-1]
    return float(number.replace(",", ""))


def _has_same_final_number(text, expected):
    written = final_number(text)
    right = final_number(expected)
    if written is None or right is None:
        return False
    return math.isclose(written, right, abs_tol=NUMBER_TOLERANCE)


def _has_every_value(example, text):
    """Whether the answer holds each of the prompt's values that the reference holds."""
    # After the domain, each line of a prompt is an act, a slot and perhaps a value.
    acts = [line.split(" ", 2) for line in example["prompt"][-1]["content"].lower().split("\n")[1:]]
    values = [act[2] for act in acts if len(act) == 3]
    return all(value in text.lower() for value in values if value in reference(example).lower())


def parsed_json(text):
    """An answer, or the call between its tags. None if it does not parse."""
    try:
        return json.loads(text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    except ValueError:
        return None
