"""Bring a chat's messages, as ShareGPT, OpenAI or Anthropic write them, into the form that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vocabx_hf.corpus.examples.values import as_flag, as_list, as_text, parsed
from vocabx_hf.errors import VocabXError

Message = dict[str, Any]
Part = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
STANDARD_KEYS = frozenset(("role", "content", "tool_calls", "weight", *REASONING_KEYS))

_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_TRAIN_KEYS = ("loss", "train", "training")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def text_of(message: Message) -> str:
    """A message's words, whether its content is a string or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def parts_of(message: Message) -> list[Part]:
    """Content is a list of parts only where it holds more than text."""
    return message["content"] if isinstance(message["content"], list) else []


def reasoning_of(message: Message) -> str:
    """An answer's reasoning, from its own field or from a thinking block in the content."""
    if message["role"] != "assistant":
        return ""
    own = next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")
    return (own or text_of(message).rpartition("</think>")[0].rpartition("<think>")[2]).strip()


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The `name` and `arguments` of each tool that a message calls."""
    return [call["function"] for call in message.get("tool_calls") or ()]


def is_answer(message: Message) -> bool:
    """Whether the model is to learn to write this message. One with a weight of 0 is context only."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = {str(key).lower() for key in value}
    return ("from" in keys and "value" in keys) or ("role" in keys and bool(keys & {"content", "tool_calls", "parts"}))


def read_chat(messages: Any, column: str) -> list[Message]:
    """
    >>> read_chat([{"from": "Human", "value": [{"type": "text", "text": "Hi"}]}], "conversations")
    [{'role': 'user', 'content': 'Hi'}]
    """
    messages = parsed(messages, column)
    if not isinstance(messages, (list, tuple)) or not messages:
        found = type(messages).__name__ if messages else "nothing"
        raise VocabXError(f"`{column}` holds {found} where a list of messages belongs, each with `role` and `content`.")
    return [standard for message in messages for standard in _read_message(message, column)]


def _read_message(given: Any, column: str) -> list[Message]:
    if not isinstance(given, Mapping):
        raise VocabXError(f"`{column}` holds {type(given).__name__} items. Give objects with `role` and `content`.")
    has_only_text = len(given) == 2 and isinstance(given.get("content"), str)
    if has_only_text and given.get("role") in ("system", "user", "assistant"):
        return [dict(given)]
    fields = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    name = _take(fields, "role", "from")
    role = _ROLES.get(str(name).strip().lower().replace("-", "_"))
    if not role:
        raise VocabXError(f"{name!r} is not a known role. Use system, user, assistant or tool.")
    content = _take(fields, "content", "value", "text", "parts", "refusal")
    calls = as_list(parsed(fields.pop("tool_calls", []), "tool_calls")) + as_list(parsed(fields.pop(_CALL, []), _CALL))
    if role == _CALL:
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        calls += as_list(parsed(content[thought.end() :] if thought else content, _CALL))
        role, content = "assistant", thought and thought[0]
    if calls and role != "assistant":
        raise VocabXError(f"A {role} message holds tool calls. Give them in an assistant message.")

    results: list[Message] = []
    if isinstance(content, list) and (not content or any(map(_is_part, content))):
        content = _read_parts(content, fields, calls, results)
    else:
        content = "" if content is None else as_text(content, "content")
    message = {"role": role, "content": content, **fields}
    if calls:
        message["tool_calls"] = list(map(_read_call, calls))
    _read_weight(message)
    return results if results and not content else [*results, message]


def _take(fields: dict[str, Any], *names: str) -> Any:
    name = next((name for name in names if fields.get(name, "") != ""), names[0])
    return fields.pop(name, None)


def _is_part(value: Any) -> bool:
    """As against an item of a JSON answer, which may have a `type` or a `text` too."""
    if not isinstance(value, Mapping):
        return False
    keys = {key for key, item in value.items() if item is not None}
    media = ("image", "audio", "video", "input_", "output_", "tool_", "thinking", "reasoning", "refusal", "file")
    return keys == {"text"} or value.get("type") == "text" or str(value.get("type")).startswith(media)


def _read_parts(parts: list[Any], fields: Message, calls: list[Any], results: list[Message]) -> Any:
    """The content: a string, unless it holds an image or the like. Other kinds of part go to the other arguments."""
    content: list[Any] = []
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = part.get("type")
        keys = ("text", "value", "content", "thinking", "refusal")
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if kind in ("thinking", "reasoning"):
            fields["reasoning_content"] = fields.get("reasoning_content", "") + as_text(value or "", "content")
        elif kind in ("tool_use", "tool_call"):
            calls.append(part if "name" in part or "function" in part else parsed(value, "tool_call"))
        elif kind == "tool_result":
            call = {"tool_call_id": part.get("tool_use_id"), "name": part.get("name")}
            results += _read_message({"role": "tool", "content": value, **call}, "content")
        elif kind not in _TEXT_PARTS:
            content.append({key: item for key, item in part.items() if item is not None})
        elif value is None:
            raise VocabXError(f"A part of a message has no text, but {list(part)}. Give it under `text`.")
        else:
            content.append({"type": "text", "text": as_text(value, "content")})
    return content if any(part["type"] != "text" for part in content) else text_of({"content": content})


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise VocabXError("A tool call has no name. Give it as an object with `name` and `arguments`.")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    arguments = parsed(arguments, "arguments")
    if not isinstance(arguments, Mapping):
        raise VocabXError(f"The `arguments` of the call to {function['name']!r} are not an object. Name each of them.")
    if function is call:
        call = {"type": "function", **({"id": call["id"]} if call.get("id") else {})}
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _read_weight(message: Message) -> None:
    """Leaves a `weight` of 0 on an answer that is not to be learnt, and none on any other message."""
    weight = message.pop("weight", 1)
    flags = [as_flag(message.pop(key)) for key in _TRAIN_KEYS if as_flag(message.get(key)) is not None]
    if message["role"] != "assistant":
        return
    if (wanted := as_flag(weight)) is None:
        raise VocabXError(f"An answer's `weight` is {json.dumps(weight)}. Give 1 to train on it, or 0 for context.")
    if not (wanted and all(flags)):
        message["weight"] = 0
