"""The files of hosted fine-tuning services, each mapped onto the columns and parts that `shapes` reads.

A format is the columns that tell it, and a function that rewrites a row. To add one, list it in `HOSTED_FORMATS`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vocabx_hf.errors import VocabXError, first_line

Row = dict[str, Any]

_TRL_SHAPES = ({"prompt", "completion"}, {"messages"}, {"conversations"}, {"text"})


class HostedFormat(NamedTuple):
    name: str
    columns: frozenset[str]
    """A row of this format has these, in lower case."""
    rewrite: Callable[[Row], None]
    applies: Callable[[Row], bool] = bool
    """Tells it from other formats that have the same columns."""


def rewrite_hosted(row: Row) -> None:
    """Rewrite a row in place, if it is in one of the formats. Beside one of TRL's shapes, other columns are spare."""
    own_shape = next((shape for shape in _TRL_SHAPES if shape <= row.keys()), None)
    for each in HOSTED_FORMATS:
        if each.columns <= (own_shape or row.keys()) and each.applies(row):
            try:
                each.rewrite(row)
            except (AttributeError, LookupError, TypeError) as error:
                raise VocabXError(
                    f"The example has the columns of {each.name}, and not its form "
                    f"({type(error).__name__}: {first_line(error)}). Write it as that service documents."
                ) from error
            return


def _take(row: Row, name: str) -> Any:
    """Remove a column that may be in camel case or in snake case."""
    spelling = next((key for key in row if key.replace("_", "").lower() == name), None)
    return row.pop(spelling) if spelling else None


def _holds_objects(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and any(isinstance(item, Mapping) and item.keys() & keys for item in value)


def _tool(spec: Row, parameters: Any) -> Row:
    function = {"name": spec["name"], "description": spec.get("description"), "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _openai_preference(row: Row) -> None:
    asked = row.pop("input")
    row["prompt"] = asked["messages"]
    row["tools"] = asked.get("tools") or []
    row["chosen"] = row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output", [])


def _openai_responses(row: Row) -> None:
    items = row.pop("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    output = row.pop("output", [])
    if isinstance(output, str):
        output = [{"role": "assistant", "content": output}]
    messages: list[Row] = []
    for item in [*items, *output]:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "content": item["output"], "tool_call_id": item.get("call_id")})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
        else:
            # The reasoning, the words and the calls of one answer are items in a row.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "weight": item.get("weight")})
            messages[-1]["content"] += _response_parts(kind, item)
    row["messages"] = messages
    row["system"] = row.pop("instructions", "")
    tools = row.get("tools") or []
    row["tools"] = [_tool(tool, tool.get("parameters")) if "name" in tool else tool for tool in tools]


def _response_parts(kind: str, item: Row) -> list[Row]:
    if kind == "function_call":
        return [{"type": "tool_use", "id": item.get("call_id"), "name": item["name"], "input": item["arguments"]}]
    if kind == "reasoning":
        return [{"type": "thinking", "text": part["text"]} for part in item.get("content") or item["summary"]]
    if kind != "message":
        raise VocabXError(f"An item of the type {kind!r} is the service's own work. Leave such examples out.")
    content = item["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _gemini(row: Row) -> None:
    turns = row.pop("contents")
    row["messages"] = [
        {"role": turn.get("role", "user"), "content": [_gemini_part(dict(part)) for part in turn["parts"]]}
        for turn in turns
    ]
    system = _take(row, "systeminstruction") or ""
    row["system"] = system if isinstance(system, str) else system["parts"]
    functions = [each for tool in row.get("tools") or [] for each in _take(dict(tool), "functiondeclarations") or []]
    row["tools"] = [_tool(each, each.get("parameters")) for each in functions]


def _gemini_part(part: Row) -> Row:
    if call := _take(part, "functioncall"):
        return {"type": "tool_use", "name": call["name"], "input": call.get("args")}
    if result := _take(part, "functionresponse"):
        return {"type": "tool_result", "name": result.get("name"), "content": result["response"]}
    if media := _take(part, "inlinedata") or _take(part, "filedata"):
        media = dict(media)
        kind = (_take(media, "mimetype") or "image").partition("/")[0]
        return {"type": kind, "data": media.get("data"), "url": _take(media, "fileuri")}
    return {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}


def _is_bedrock(row: Row) -> bool:
    if any(name.lower() in ("schemaversion", "toolconfig") for name in row):
        return True
    messages = row["messages"] if isinstance(row["messages"], list) else []
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return any(_holds_objects(content, "toolUse", "toolResult", "reasoningContent") for content in contents)


def _bedrock(row: Row) -> None:
    _take(row, "schemaversion")
    row["messages"] = [
        {**turn, "content": [_bedrock_part(part) for part in turn["content"]]}
        if isinstance(turn["content"], list)
        else turn
        for turn in row["messages"]
    ]
    if config := _take(row, "toolconfig"):
        specs = [tool["toolSpec"] for tool in config["tools"]]
        row["tools"] = [_tool(spec, spec.get("inputSchema", {}).get("json")) for spec in specs]


def _bedrock_part(part: Row) -> Row:
    if call := part.get("toolUse"):
        return {"type": "tool_use", "id": call.get("toolUseId"), "name": call["name"], "input": call.get("input")}
    if result := part.get("toolResult"):
        content = [{"type": "text", "text": each["json"]} if "json" in each else each for each in result["content"]]
        return {"type": "tool_result", "tool_use_id": result.get("toolUseId"), "content": content}
    if reasoning := part.get("reasoningContent"):
        return {"type": "thinking", "text": reasoning["reasoningText"]["text"]}
    kind = next(iter(part))
    return {"type": kind, **part}


def _xtuner(row: Row) -> None:
    rounds = row.pop("conversation")
    if len(rounds) == 1 and not (rounds[0].get("system") or rounds[0].get("input")):  # Its form for plain text.
        row["text"] = rounds[0]["output"]
        return
    roles = {"system": "system", "input": "user", "output": "assistant"}
    row["messages"] = [
        {"role": role, "content": each[key]} for each in rounds for key, role in roles.items() if each.get(key)
    ]


def _is_responses(row: Row) -> bool:
    return "instruction" not in row and any(_holds_objects(row.get(name), "role") for name in ("input", "output"))


def _is_xtuner(row: Row) -> bool:
    return _holds_objects(row["conversation"], "output")


HOSTED_FORMATS = [
    HostedFormat("OpenAI's preference format", frozenset({"input", "preferred_output"}), _openai_preference),
    HostedFormat("OpenAI's Responses format", frozenset({"input"}), _openai_responses, _is_responses),
    HostedFormat("Gemini's format", frozenset({"contents"}), _gemini, lambda row: isinstance(row["contents"], list)),
    HostedFormat("Bedrock's format", frozenset({"messages"}), _bedrock, _is_bedrock),
    HostedFormat("XTuner's format", frozenset({"conversation"}), _xtuner, _is_xtuner),
]
