"""Bring an example of any known shape into one of TRL's three: text, prompt and completion, or messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from vocabx_hf.corpus.examples.messages import Message, is_answer, is_message, read_chat, text_of
from vocabx_hf.corpus.examples.values import as_flag, as_text, parsed
from vocabx_hf.errors import VocabXError

MAX_EXAMPLE_CHARACTERS = 64_000_000
MAX_NESTING = 100

_CHATS = ("messages", "conversations", "conversation")
_OUTPUTS = ("output", "response")
SHAPES = (
    {"text"}, {"prompt", "completion"}, {"chosen", "rejected"}, {"prompt", "chosen"},
    *({name} for name in _CHATS), *({"instruction", name} for name in _OUTPUTS),
)  # fmt: skip
"""The sets of columns that make an example."""


class UnknownShapeError(VocabXError):
    """An example's columns are not those of any shape."""


class Example(dict[str, Any]):
    """An example that has been standardised and checked."""

    unused: Sequence[str] = ()
    """The given columns that hold something, and do not reach the model."""
    is_preferred = False
    """Whether it was a preference pair, of which `rejected` was taken out."""
    is_unwanted = False
    """Whether its answer was marked as a bad one, and so was taken out."""
    is_unfinished = False
    """Whether a teacher's answer was cut off, so that its end is no place to stop."""


def standardise(example: Any, *, chat: bool = False, prompts_alone: bool = False) -> Example:
    """The example in TRL's form, with only the columns that reach the model.

    `chat` makes a chat of a plain prompt and its answer. `prompts_alone` lets a `prompt` do without an answer.

    >>> standardise({"conversations": [{"from": "human", "value": "Hi"}]})
    {'messages': [{'role': 'user', 'content': 'Hi'}]}
    """
    if isinstance(example, Example):
        return example
    if isinstance(example, str):
        example = {"text": example}
    elif isinstance(example, list) and example and is_message(example[0]):
        example = {"messages": example}
    elif not isinstance(example, Mapping):
        raise VocabXError(f"An example is a string or an object with columns, not {type(example).__name__}.")
    # Reading a column takes it out of these, so what is left at the end is unused.
    columns = {name: value for name, value in example.items() if value is not None}
    try:
        standard = Example(_reshaped(columns, chat, prompts_alone))
    except UnknownShapeError:
        if nulls := [name for name in example if name not in columns and any(name in shape for shape in SHAPES)]:
            raise VocabXError(f"`{nulls[0]}` is null. Give it a value, or take the example out.") from None
        raise
    if example.get("chosen") is not None and "chosen" not in columns:
        standard.is_preferred = True
        columns.pop("rejected", None)
    if _is_unwanted(columns, standard):
        standard.is_unwanted = True
        _drop_answer(standard)
    if is_chat(standard):
        _add_system(columns, standard)
        _add_tools(columns, standard, wraps=example.get("conversations") is not None)
    standard.unused = [name for name, value in columns.items() if not isinstance(value, (str, list, dict)) or value]
    _check_limits(standard)
    return standard


def is_chat(example: Any) -> bool:
    """Whether an example goes through the chat template."""
    example = standardise(example)
    return "messages" in example or isinstance(example.get("prompt"), list)


def messages_of(example: Mapping[str, Any]) -> list[Message]:
    """All the messages of a standardised chat."""
    return example.get("messages") or example["prompt"] + example["completion"]


def has_answer(example: Any) -> bool:
    """Whether an example holds anything to train on. All of a plain text is."""
    example = standardise(example, prompts_alone=True)
    if not is_chat(example):
        return "text" in example or "completion" in example
    return any(map(is_answer, messages_of(example)[first_answer(example) :]))


def first_answer(example: Mapping[str, Any]) -> int:
    """How many of a chat's messages are only read: those of its `prompt`, or a greeting that opens it."""
    return len(example["prompt"]) if "prompt" in example else min(len(example["messages"]) - 1, 1)


def awaits_answer(example: Example) -> bool:
    """Whether an example is a prompt alone, or a chat whose last turn has yet to be answered."""
    return not has_answer(example) or (is_chat(example) and messages_of(example)[-1]["role"] != "assistant")


def question_of(example: Example) -> dict[str, Any]:
    """An example as a `prompt`, without the answer that ends it."""
    if not is_chat(example):
        return {"prompt": example["prompt"]}
    messages = list(messages_of(example))
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    others = {name: value for name, value in example.items() if name not in ("messages", "prompt", "completion")}
    return {"prompt": messages, **others}


def has_empty_answer(example: Example) -> bool:
    if not is_chat(example):
        return not example.get("completion", "?").strip()
    # OLMo's data holds its calls as text, under `function_calls`.
    said = (
        text_of(answer).strip() or answer.get("tool_calls") or answer.get("function_calls")
        for answer in filter(is_answer, example.get("completion") or example["messages"])
    )
    return not all(said)


def _reshaped(columns: dict[str, Any], chat: bool, prompts_alone: bool) -> dict[str, Any]:
    given = list(columns)
    if "chosen" in columns and ("rejected" in columns or ("prompt" in columns and "completion" not in columns)):
        return _preferred(columns, chat)
    if "prompt" in columns and "completion" in columns:
        return _pair(_turns(columns, "prompt"), _turns(columns, "completion"), chat)
    for name in _CHATS:
        if name in columns and (name != "conversation" or "text" not in columns):
            return {"messages": read_chat(columns.pop(name), name)}
    output = next((name for name in _OUTPUTS if name in columns), None)
    if "instruction" in columns and output and (output == "output" or "text" not in columns):
        answer = {"role": "assistant", "content": as_text(columns.pop(output), output)}
        return {"messages": [*_alpaca_prompt(columns), answer]}
    if isinstance(columns.get("text"), (str, int, float, VocabXError)):
        if chat:
            raise UnknownShapeError("Plain `text` has no prompt and answer to make a chat of.")
        return {"text": as_text(columns.pop("text"), "text")}
    if prompts_alone and ("prompt" in columns or "instruction" in columns):
        prompt = _turns(columns, "prompt") if "prompt" in columns else _alpaca_prompt(columns)
        return {"messages": _as_messages(prompt, "user")} if chat or isinstance(prompt, list) else {"prompt": prompt}
    if "input_ids" in columns:
        raise VocabXError("The data is pre-tokenized: its `input_ids` are the old vocabulary's. Pass the text.")
    raise UnknownShapeError(
        f"The columns {given} are of no known shape. An example needs `text`, `messages`, `prompt` and `completion`, "
        "`conversations`, `chosen` and `rejected`, or `instruction` and `output`."
    )


def _turns(columns: dict[str, Any], name: str) -> Any:
    """A column that holds either text or messages. An answer may also be an object, which is written as JSON."""
    value = columns.pop(name)
    if isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"')):  # From a table's cell.
        value = chat if _are_messages(chat := _json_or_none(value)) else value
    if is_message(value) or _are_messages(value):
        return read_chat(value if isinstance(value, list) else [value], name)
    if isinstance(value, (list, Mapping)) and (name == "prompt" or value == []):
        raise VocabXError(f"`{name}` holds neither text nor messages. Give one example a line, and `{name}` as either.")
    return as_text(value, name)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def _json_or_none(text: str) -> Any:
    try:
        return parsed(text, "")
    except VocabXError:
        return None


def _as_messages(turns: Any, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _pair(prompt: Any, completion: Any, chat: bool) -> dict[str, Any]:
    if isinstance(prompt, str) and isinstance(completion, str) and not chat:
        return {"prompt": prompt, "completion": completion}
    prompt, completion = _as_messages(prompt, "user"), _as_messages(completion, "assistant")
    repeats_prompt = len(completion) > len(prompt) and completion[: len(prompt)] == prompt
    return {"prompt": prompt, "completion": completion[len(prompt) :] if repeats_prompt else completion}


def _alpaca_prompt(columns: dict[str, Any]) -> list[Message]:
    history = parsed(columns.pop("history", None), "history") or []
    if _are_messages(history):
        messages = read_chat(history, "history")
    elif isinstance(history, list) and all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        messages = [{"role": roles[i], "content": as_text(pair[i], "history")} for pair in history for i in (0, 1)]
    else:
        raise VocabXError("`history` is not a list of [question, answer] pairs. Give it as one.")
    names = [name for name in ("instruction", "question", "input", "context") if name in columns]
    question = "\n\n".join(filter(None, (as_text(columns.pop(name), name) for name in names)))
    return [*messages, {"role": "user", "content": question}]


def _preferred(columns: dict[str, Any], chat: bool) -> dict[str, Any]:
    """A preference pair as its prompt and `chosen`. The prompt may have a column, be repeated in `chosen`, or both."""
    chosen = _turns(columns, "chosen")
    is_whole = isinstance(chosen, list) and any(message["role"] == "user" for message in chosen)
    if name := next((name for name in _CHATS if name in columns), None):
        prompt: Any = read_chat(columns.pop(name), name)
        while len(prompt) > 1 and prompt[-1]["role"] == "assistant":  # One of the two answers, said again.
            prompt.pop()
    elif "prompt" in columns:
        prompt = _turns(columns, "prompt")
    else:
        prompt = _alpaca_prompt(columns) if columns.keys() & {"instruction", "question", "input"} else []

    if is_whole:
        if isinstance(prompt, list):
            chosen = [message for message in prompt if message not in chosen] + chosen
        last_question = max(i for i, message in enumerate(chosen) if message["role"] == "user")
        prompt, chosen = chosen[: last_question + 1], chosen[last_question + 1 :]
        if any(text_of(message) == columns.get("prompt") for message in prompt):
            del columns["prompt"]
        return {"prompt": prompt, "completion": chosen} if chosen else {"messages": prompt}
    if not prompt and isinstance(chosen, str):
        shared = commonprefix([chosen, as_text(columns.get("rejected", ""), "rejected")])
        # The two answers may open alike. Anthropic's files say where the last turn starts; else a word is kept whole.
        turn = shared.rfind("\n\nAssistant:")
        prompt = shared[: turn + len("\n\nAssistant:") if turn >= 0 else max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if not prompt:
        raise UnknownShapeError("`chosen` has no prompt: there is no `prompt` column, and `rejected` opens otherwise.")
    if isinstance(prompt, str) and isinstance(chosen, str):
        chosen = chosen.removeprefix(prompt)
    return _pair(prompt, chosen, chat)


def _is_unwanted(columns: dict[str, Any], standard: Example) -> bool:
    """Unpaired preference data marks each answer as good or bad: TRL under `label`, LLaMA-Factory under `kto_tag`."""
    if "text" in standard:
        return False
    if as_flag(columns.get("kto_tag")) is not None:
        return not as_flag(columns.pop("kto_tag"))
    label = columns.get("label")
    if str(label).strip().lower() in ("true", "false"):
        return not as_flag(columns.pop("label"))
    if "completion" in standard and as_flag(label) is False:
        raise VocabXError(
            "`label` is 0, which may mark an unwanted answer or name a class. Write true and false for the first; "
            "for the second, rename the column."
        )
    return False


def _drop_answer(standard: Example) -> None:
    if not is_chat(standard):
        standard.pop("completion", None)
        return
    messages = standard.pop("prompt", None) or standard["messages"]
    standard.pop("completion", None)
    standard["messages"] = [{**each, "weight": 0} if is_answer(each) else each for each in messages]


def _add_system(columns: dict[str, Any], standard: Example) -> None:
    """A chat's own system turn comes first: a column that says something else is then unused."""
    key = "messages" if "messages" in standard else "prompt"
    for name in ("system", "system_prompt"):
        if columns.get(name):
            (system,) = read_chat([{"role": "system", "content": columns[name]}], name)
            if standard[key][0]["role"] not in ("system", "developer"):
                standard[key] = [system, *standard[key]]
            if standard[key][0]["content"] == system["content"]:
                del columns[name]


def _add_tools(columns: dict[str, Any], standard: Example, wraps: bool) -> None:
    """ShareGPT's tools and OpenAI's old `functions` lack the wrapping that templates look for."""
    for name in ("tools", "functions"):
        if "tools" not in standard and (tools := parsed(columns.pop(name, None), name)):
            tools = [parsed(tool, name) for tool in (tools if isinstance(tools, (list, tuple)) else [tools])]
            if not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
                _check_limits({name: tools})
                raise VocabXError(f"`{name}` is not a list of objects. Give each tool's JSON schema.")
            if wraps or name == "functions":
                tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
            standard["tools"] = tools
    if keywords := parsed(columns.pop("chat_template_kwargs", None), "chat_template_kwargs"):
        if not isinstance(keywords, Mapping):
            raise VocabXError("`chat_template_kwargs` is not an object. Give it as one.")
        standard["chat_template_kwargs"] = keywords


def _check_limits(example: dict[str, Any]) -> None:
    level, n_characters = list(example.values()), 0
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                n_characters += len(value)
            elif isinstance(value, (dict, list, tuple)):
                inner += value.values() if isinstance(value, dict) else value
        if n_characters > MAX_EXAMPLE_CHARACTERS:
            raise VocabXError(
                f"The example has over {MAX_EXAMPLE_CHARACTERS:,} characters. Split it into shorter examples."
            )
        if not (level := inner):
            return
    raise VocabXError(f"The example is nested more than {MAX_NESTING} levels deep. Flatten it.")
