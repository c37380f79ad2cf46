"""The corpora of tool calls, and of a dialogue's replies."""

import re
from ast import literal_eval

from benchmarks.sources.chats import chat
from benchmarks.sources.files import read_json
from benchmarks.sources.splitting import split_by

ROLES = {"USER": "user", "SYSTEM": "assistant"}
JSON_TYPES = {"int": "integer", "float": "number", "bool": "boolean"}


def _tool(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _calling(calls):
    """The assistant's turn, from (name, arguments) pairs."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function} for function in functions],
    }


def _with_one_service(folder):
    for path in sorted(folder.glob("dialogues_*.json")):
        yield from (dialogue for dialogue in read_json(path) if len(dialogue["services"]) == 1)


def _tools_of(service):
    slots = {}
    for slot in service["slots"]:
        choices = {"enum": slot["possible_values"]} if slot["is_categorical"] else {}
        slots[slot["name"]] = {"type": "string", "description": slot["description"], **choices}
    for intent in service["intents"]:
        properties = {name: slots[name] for name in (*intent["required_slots"], *intent["optional_slots"])}
        yield _tool(intent["name"], intent["description"], properties, intent["required_slots"])


def tool_calls(source):
    for split in ("train", "test"):
        tools = {each["service_name"]: list(_tools_of(each)) for each in read_json(source / split / "schema.json")}
        for dialogue in _with_one_service(source / split):
            prompt = [{"role": "system", "content": "You are a helpful assistant. Today is Friday, 2019-03-01."}]
            for turn in dialogue["turns"]:
                call = turn["frames"][0].get("service_call")
                if call:
                    answer = _calling([(call["method"], call["parameters"])])
                    yield split, {"prompt": prompt, "completion": [answer], "tools": tools[dialogue["services"][0]]}
                    break
                prompt.append({"role": ROLES[turn["speaker"]], "content": turn["utterance"]})


def replies(source):
    for dialogue in _with_one_service(source / "train"):
        domain = dialogue["services"][0].split("_")[0]
        for turn in dialogue["turns"]:
            acts = turn["frames"][0]["actions"]
            if turn["speaker"] == "SYSTEM" and sum(bool(act["values"]) for act in acts) >= 2:
                lines = [" ".join(filter(None, (act["act"].lower(), act["slot"], *act["values"]))) for act in acts]
                yield split_by(dialogue["dialogue_id"]), chat("\n".join([domain, *lines]), turn["utterance"])


def many_tools(source):
    for name in ("dev", "test_in_domain", "test_out_domain"):
        for row in read_json(source / f"Seal-Tools_Dataset/dataset_for_finetune/{name}.json"):
            asked, answered = (turn["value"] for turn in row["conversations"])
            apis, request = re.search(r'api_list = (.*)\ntask_instruction = "(.*)"\nOutput:', asked, re.DOTALL).groups()
            answer = _calling((call["api"], call["parameters"]) for call in literal_eval(answered))
            messages = [{"role": "user", "content": request}, answer]
            yield split_by(request), {"messages": messages, "tools": list(map(_tool_of_api, literal_eval(apis)))}


def _tool_of_api(api):
    properties = {
        name: {"type": JSON_TYPES.get(each["type"], "string"), "description": each["description"]}
        for name, each in api["parameters"].items()
    }
    return _tool(api["api_name"], api["api_description"], properties, api["required"])
