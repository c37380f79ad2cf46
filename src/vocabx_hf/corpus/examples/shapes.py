"""Parse a row of any known shape into an `Example`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples import Chat, Example, Pair, PlainText
from vocabx_hf.corpus.examples.hosted import HOSTED_FORMATS, rewrite_hosted
from vocabx_hf.corpus.examples.images import take_images
from vocabx_hf.corpus.examples.messages import Message, is_answer, is_message, read_chat, text_of
from vocabx_hf.corpus.examples.values import as_flag, as_list, as_text, parsed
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
_HERE = Path()


class UnknownShapeError(VocabXError):
    """An example's columns are not those of any shape."""


class AmbiguousLabelError(VocabXError):
    """A false `label`. It is no bad example, so it is never skipped: that might drop a whole class."""

    def __init__(self, label: Any) -> None:
        super().__init__(
            f"`label` is {label}, which may mark an unwanted answer or name a class. To leave such examples out, "
            "rename the column `kto_tag`. To train on them, rename it anything else, or remove it."
        )


def names_a_shape(row: Mapping[str, Any]) -> bool:
    """Whether an object with these keys, in lower case, is one example."""
    is_hosted = any(each.columns <= row.keys() and each.applies(dict(row)) for each in HOSTED_FORMATS)
    return is_hosted or any(shape <= row.keys() for shape in SHAPES)


def parse_example(row: Any, *, chat: bool = False, prompts_alone: bool = False, folder: Path = _HERE) -> Example:
    """`chat` makes a chat of a plain prompt and its answer. `prompts_alone` lets a `prompt` do without an answer.

    The paths of images are relative to `folder`.

    >>> parse_example({"conversations": [{"from": "human", "value": "Hi"}]}).to_row()
    {'messages': [{'role': 'user', 'content': 'Hi'}]}
    """
    if isinstance(row, Example):
        return row
    if isinstance(row, str):
        row = {"text": row}
    elif isinstance(row, list) and row and is_message(row[0]):
        row = {"messages": row}
    elif not isinstance(row, Mapping):
        raise VocabXError(f"An example is a string or an object with columns, not {type(row).__name__}.")
    # Reading a column takes it out of these, so what is left at the end is unused.
    columns = {name: value for name, value in row.items() if value is not None}
    rewrite_hosted(columns)
    had_chosen = "chosen" in columns
    images = _take_image_column(columns)
    try:
        example = _reshaped(columns, chat, prompts_alone)
    except UnknownShapeError:
        nulls = [name for name in row if row[name] is None and any(name in shape for shape in SHAPES)]
        if nulls:
            raise VocabXError(f"`{nulls[0]}` is null. Give it a value, or take the example out.") from None
        raise
    if had_chosen and "chosen" not in columns:
        example = replace(example, is_preferred=True)
        columns.pop("rejected", None)
    if _is_unwanted(columns, example):
        example = _without_answers(example)
    elif columns.get("label") is False and _may_be_unwanted(example):
        raise AmbiguousLabelError(False)
    if isinstance(example, Chat):
        example = _with_system(columns, example)
        example = _with_tools(columns, example, wraps=row.get("conversations") is not None)
        messages, images = take_images(example.messages, images, folder)
        example = replace(example, messages=messages, images=images)
    elif images:
        raise VocabXError("The example has an image, which only a chat has a place for. Give `messages`, or --chat.")
    _check_limits(example.to_row())
    unused = [name for name, value in columns.items() if not isinstance(value, (str, list, dict)) or value]
    return replace(example, unused=unused) if unused else example


def _take_image_column(columns: dict[str, Any]) -> list[Any]:
    images = columns.pop("images", None) or columns.pop("image", None) or []
    if isinstance(images, str) and images.startswith("["):  # From a table's cell.
        images = parsed(images, "images")
    return list(images) if isinstance(images, (list, tuple)) else [images]


def _reshaped(columns: dict[str, Any], chat: bool, prompts_alone: bool) -> Example:
    given = list(columns)
    if "chosen" in columns and ("rejected" in columns or ("prompt" in columns and "completion" not in columns)):
        return _preferred(columns, chat)
    if "prompt" in columns and "completion" in columns:
        return _pair(_turns(columns, "prompt"), _turns(columns, "completion"), chat)
    for name in _CHATS:
        if name in columns and (name != "conversation" or "text" not in columns):
            return Chat(read_chat(columns.pop(name), name))
    output = next((name for name in _OUTPUTS if name in columns), None)
    if "instruction" in columns and output and (output == "output" or "text" not in columns):
        answer = {"role": "assistant", "content": as_text(columns.pop(output), output)}
        return Chat([*_alpaca_prompt(columns), answer])
    if isinstance(columns.get("text"), (str, int, float, VocabXError)):
        if chat:
            raise UnknownShapeError("Plain `text` has no prompt and answer to make a chat of.")
        return PlainText(as_text(columns.pop("text"), "text"))
    if prompts_alone and ("prompt" in columns or "instruction" in columns):
        prompt = _turns(columns, "prompt") if "prompt" in columns else _alpaca_prompt(columns)
        return Chat(_as_messages(prompt, "user")) if chat or isinstance(prompt, list) else Pair(prompt)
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
        with suppress(VocabXError):
            decoded = parsed(value, name)
            value = decoded if _are_messages(decoded) else value
    if is_message(value) or _are_messages(value):
        return read_chat(value if isinstance(value, list) else [value], name)
    if isinstance(value, (list, Mapping)) and (name == "prompt" or value == []):
        raise VocabXError(f"`{name}` holds neither text nor messages. Give one example a line, and `{name}` as either.")
    return as_text(value, name)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def _as_messages(turns: Any, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _pair(prompt: Any, completion: Any, chat: bool) -> Example:
    if isinstance(prompt, str) and isinstance(completion, str) and not chat:
        return Pair(prompt, completion)
    prompt = _as_messages(prompt, "user")
    completion = _as_messages(completion, "assistant")
    repeats_prompt = len(completion) > len(prompt) and completion[: len(prompt)] == prompt
    return Chat(completion if repeats_prompt else prompt + completion, n_prompt=len(prompt))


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


def _preferred(columns: dict[str, Any], chat: bool) -> Example:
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
        return Chat(prompt + chosen, n_prompt=len(prompt) if chosen else None)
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


def _is_unwanted(columns: dict[str, Any], example: Example) -> bool:
    """Unpaired preference data marks each answer as good or bad. Only LLaMA-Factory's `kto_tag` is sure to."""
    if isinstance(example, PlainText) or as_flag(columns.get("kto_tag")) is None:
        return False
    return not as_flag(columns.pop("kto_tag"))


def _may_be_unwanted(example: Example) -> bool:
    """An answer that is itself a no repeats its false `label`, and is not judged by it."""
    is_answered = example.has_answer and not isinstance(example, PlainText)
    return is_answered and example.texts()[-1].strip(" \n.").lower() not in ("no", "false", "0")


def _without_answers(example: Example) -> Example:
    if isinstance(example, Chat):
        messages = [{**each, "weight": 0} if is_answer(each) else each for each in example.messages[: example.n_prompt]]
        return replace(example, messages=messages, n_prompt=None, is_unwanted=True)
    return Pair(example.texts()[0], is_unwanted=True)


def _with_system(columns: dict[str, Any], chat: Chat) -> Chat:
    """A chat's own system turn comes first: a column that says something else is then unused."""
    for name in ("system", "system_prompt"):
        if not columns.get(name):
            continue
        (system,) = read_chat([{"role": "system", "content": columns[name]}], name)
        chat = chat.with_system_turn(system)
        if chat.messages[0]["content"] == system["content"]:
            del columns[name]
    return chat


def _with_tools(columns: dict[str, Any], chat: Chat, wraps: bool) -> Chat:
    """ShareGPT's tools and OpenAI's old `functions` lack the wrapping that templates look for."""
    for name in ("tools", "functions"):
        given = None if chat.tools else parsed(columns.pop(name, None), name)
        if not given:
            continue
        tools = [parsed(tool, name) for tool in as_list(given)]
        if not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
            _check_limits({name: tools})
            raise VocabXError(f"`{name}` is not a list of objects. Give each tool's JSON schema.")
        if wraps or name == "functions":
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        chat = replace(chat, tools=tools)
    keywords = parsed(columns.pop("chat_template_kwargs", None), "chat_template_kwargs")
    if not keywords:
        return chat
    if not isinstance(keywords, Mapping):
        raise VocabXError("`chat_template_kwargs` is not an object. Give it as one.")
    return replace(chat, template_keywords=keywords)


def _check_limits(example: dict[str, Any]) -> None:
    level = list(example.values())
    n_characters = 0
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
        if not inner:
            return
        level = inner
    raise VocabXError(f"The example is nested more than {MAX_NESTING} levels deep. Flatten it.")
