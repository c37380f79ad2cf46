"""A tokenizer's chat template, and what made-up chats show of the way that it writes turns."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from vocabx_hf.corpus.examples.messages import Message, calls_of
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.tokenizer.patterns import trie

_FIXED_DAY = datetime(2024, 10, 26, 10, 30)
# transformers lets no function into a template, so the stand-in for its `strftime_now` is written in Jinja.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
    + "".join(f" | replace('%{code}', '{_FIXED_DAY:%{code}}')" for code in "aAbBcdDeFHIjmMpSTuwxXyYzZ")
    + " }}{% endmacro %}"
)

_MAX_HEADER = 24

# The words of the made-up chats, which no template has of its own.
_QUESTION = "VocabXQuestion"
_ANSWER = "VocabXAnswer"
_NEXT = "VocabXNext"
_ASKED: list[Message] = [{"role": "user", "content": _QUESTION}]
_ANSWERED = [*_ASKED, {"role": "assistant", "content": _ANSWER}]
_ASKED_AGAIN = [*_ANSWERED, {"role": "user", "content": _NEXT}]
_ARGUMENTS = {"key": _ANSWER}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
_CALLED = [*_ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_RESULT = {"role": "tool", "content": _NEXT, "name": "f", "tool_call_id": _CALL["id"]}


class Header(NamedTuple):
    text: str
    follows_added_token: bool
    takes_line_breaks: bool = False
    """Whether those that start the message stay with it, as in the base. A processor writes some before an image."""


class ChatTemplate:
    """A template that prints the date gets a fixed one unless `today` is set, so that what is learnt is repeatable."""

    def __init__(self, tokenizer: FastTokenizer, *, today: bool = False) -> None:
        self._tokenizer, self._today = tokenizer, today
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]

    def apply(self, messages: Sequence[Message], prompt: bool = False, **keywords: Any) -> str:
        """The text of a chat; with `prompt`, up to where the model starts to answer."""
        if not self._tokenizer.chat_template:
            raise VocabXError(
                "The examples are chats, but the tokenizer has no chat template. Use the model's instruct "
                "version, or pass chat_template= (--chat-template FILE on the command line)."
            )
        return self.apply_unchanged(self.fitted(messages), prompt, **keywords)

    def apply_unchanged(self, messages: Sequence[Message], prompt: bool = False, **keywords: Any) -> str:
        try:
            if self.prints_date and not self._today:
                template = self._tokenizer.get_chat_template(tools=keywords.get("tools"))
                keywords["chat_template"] = _FIXED_CLOCK + template
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=prompt, **keywords
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may fail as any other does.
            raise VocabXError(
                f"The model's chat template refuses this chat: {first_line(error)}. Change the example to suit it."
            ) from error

    def fitted(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages as this template reads them. It may want parts, arguments as text, or a name on each result."""
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        if any(map(calls_of, messages)) and self._wants_argument_text:
            messages = list(map(_with_argument_text, messages))
        if any(message["role"] == "tool" and "name" not in message for message in messages) and self._wants_names:
            messages = list(_with_named_results(messages))
        return messages

    @cached_property
    def _wants_names(self) -> bool:
        unnamed = {"role": "tool", "content": _NEXT}
        named = {**unnamed, "name": "f"}
        return not self._writes([*_CALLED, unnamed], _NEXT) and self._writes([*_CALLED, named], _NEXT)

    @cached_property
    def _wants_parts(self) -> bool:
        return not self._writes(_ANSWERED, _ANSWER) and self._writes(list(map(_in_parts, _ANSWERED)), _ANSWER)

    @cached_property
    def _wants_argument_text(self) -> bool:
        """Given an object, such a template fails, or writes it as Python does."""
        reads_objects = self._writes(_CALLED, _ANSWER) and not self._writes(_CALLED, repr(_ARGUMENTS))
        return not reads_objects and self._writes(list(map(_with_argument_text, _CALLED)), json.dumps(_ARGUMENTS))

    def _writes(self, messages: Sequence[Message], text: str) -> bool:
        with suppress(VocabXError):
            return text in self.apply_unchanged(messages)
        return False

    def _after(self, words: str, messages: Sequence[Message], prompt: bool = False, **keywords: Any) -> str:
        """What the template writes from `words` to the next message's content; nothing if it takes no such chat."""
        with suppress(VocabXError):
            return self.apply(messages, prompt, **keywords).partition(words)[2].partition(_NEXT)[0]
        return ""

    @cached_property
    def prints_date(self) -> bool:
        """Whether the template may write today's date. Some do so only with tools, or with no system turn."""
        return "strftime_now" in str(self._tokenizer.chat_template)

    @cached_property
    def writes_images(self) -> bool:
        """Whether an image part becomes a placeholder. A text model's template fails, drops it, or prints the list."""
        words = {"type": "text", "text": _QUESTION}
        with suppress(VocabXError):
            without = self.apply([{"role": "user", "content": [words]}])
            text = self.apply([{"role": "user", "content": [{"type": "image"}, words]}])
            return _QUESTION in text and text != without and "'type'" not in text
        return False

    def reads(self, key: str) -> bool:
        """Whether a value under this key of a message changes what the template writes."""
        for chat in (_ANSWERED, [{"role": "system", "content": "?"}, *_ANSWERED]):
            with suppress(VocabXError):
                if self.apply([{**message, key: _NEXT} for message in chat]) != self.apply(chat):
                    return True
        return False

    @cached_property
    def headers(self) -> list[Header]:
        """Each role's header, the assistant's with thinking on and off."""
        headers = set()
        for keywords in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            tail = self._after(_QUESTION, _ASKED, True, **keywords)
            end = self._end_of_added_tokens(tail)
            headers.add(Header(tail[end:], True) if end else Header(tail.rstrip(" "), False))
        others = {header for header in self._other_headers() if all(header.text != own.text for own in headers)}
        return sorted(header for header in headers | others if header.text)

    def _other_headers(self) -> set[Header]:
        """Those of the user's, the system's and a tool's turns, by which some trainers find what to mask."""
        leads = [self._after(_ANSWER, _ASKED_AGAIN).removeprefix(self.end_of_turn)]
        for chat in ([{"role": "system", "content": _NEXT}, *_ASKED], [*_CALLED, _RESULT]):
            with suppress(VocabXError):
                lead, found, _ = self.apply(chat).partition(_NEXT)
                if found and self._end_of_added_tokens(lead):
                    leads.append(lead)

        headers = set()
        for lead in leads:
            end = self._end_of_added_tokens(lead)
            header = lead[end:].rstrip(" ")
            # A bare line break also follows a call's opening tag, and a long text is a preamble, not a header.
            if any(map(str.isalpha, header)) and len(header) <= _MAX_HEADER:
                headers.add(Header(header, bool(end), header.endswith("\n")))
        return headers

    def _end_of_added_tokens(self, text: str) -> int:
        return max((text.rindex(token) + len(token) for token in self._added if token in text), default=0)

    @cached_property
    def answer_opener(self) -> str:
        """What stands between a user's words and every answer; empty if that is only spacing."""
        before_answer = self._after(_QUESTION, _ANSWERED).partition(_ANSWER)[0]
        opener = commonprefix([before_answer, self._after(_QUESTION, _ASKED, True)]).rstrip(" ")
        return opener if opener.strip() else ""

    @cached_property
    def user_opener(self) -> str:
        """What stands between an answer's ending and the user's next words."""
        return self._after(_ANSWER, _ASKED_AGAIN).removeprefix(self.end_of_turn).lstrip().rstrip(" ")

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """Matches an added token, or what looks like one: a template may be used with another model's tokenizer."""
        return re.compile(rf"{trie(self._added)}|<[^<>\s]{{1,40}}>")

    @cached_property
    def end_of_turn(self) -> str:
        """What the model writes to end a chat's last answer."""
        return self._answer_endings[0]

    @cached_property
    def leaves_last_turn_open(self) -> bool:
        """Whether a turn is ended only by the header of the next, as in GLM, where the model stops by writing that."""
        return not self._after(_ANSWER, _ANSWERED).strip()

    @cached_property
    def _answer_endings(self) -> tuple[str, str]:
        """What ends an answer at the end of a chat, and in its middle."""
        last = self._after(_ANSWER, _ANSWERED)
        middle = self._after(_ANSWER, _ASKED_AGAIN)
        shared = commonprefix([last, middle])
        ends = [match.end() for match in self.marker.finditer(shared)]
        # Some templates end every chat with a header, which is then shared too, but is no part of the answer.
        if ends and last != self._after(_QUESTION, _ASKED, True):
            return shared[: ends[-1]], shared[: ends[-1]]
        middle = self._to_first_marker(middle) or shared or middle[: len(middle) - len(middle.lstrip())]
        return self._to_first_marker(last) or last or middle, middle

    def _to_first_marker(self, text: str) -> str:
        return text[: match.end()] if (match := self.marker.search(text)) else ""

    @cached_property
    def end_of_call(self) -> str:
        """What ends an answer that calls a tool, where that is not what ends any other."""
        last = self._after(_ANSWER, _CALLED)
        middle = self._after(_ANSWER, [*_CALLED, _RESULT])
        if any(ending and ending in last for ending in self._answer_endings):
            return ""
        markers = self.marker.findall(middle[len(last) :])[:1] if self.leaves_last_turn_open else []
        return next(iter(markers or self.marker.findall(last)[-1:]), "")

    @cached_property
    def endings(self) -> list[str]:
        """All that may end an answer, longest first."""
        endings = {ending.strip() or ending for ending in (*self._answer_endings, self.end_of_call)}
        return sorted(endings - {""}, key=lambda ending: (-len(ending), ending))


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_named_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A result belongs to the call with its id, or else to the first that has had none."""
    waiting: list[Any] = []
    for message in messages:
        waiting = list(message.get("tool_calls") or waiting)
        if message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call.get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": call["function"]["name"], **message}
        yield message


def _with_argument_text(message: Message) -> Message:
    calls = [
        {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call, function in zip(message.get("tool_calls") or (), calls_of(message), strict=True)
    ]
    return {**message, "tool_calls": calls} if calls else message
