"""Render examples through the model's own chat template, as TRL does, and say which role each part is in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from vocabx_hf.corpus.examples.messages import STANDARD_KEYS, Message, is_answer, reasoning_of, text_of
from vocabx_hf.corpus.examples.shapes import Example, first_answer, is_chat, messages_of, standardise
from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.corpus.rendering.template import ChatTemplate
from vocabx_hf.corpus.rendering.turns import RenderedChat
from vocabx_hf.errors import VocabXError
from vocabx_hf.tokenizer.patterns import trie

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Renderer(ChatTemplate):
    def __init__(self, tokenizer: Any, *, today: bool = False) -> None:
        super().__init__(tokenizer, today=today)
        self._keys: set[str] = set()
        self._drops_reasoning = False
        self._checked: set[int] = set()

    def render(self, example: Any) -> Document:
        example = standardise(example)
        if "text" in example:
            document = Document((("text", self.without_bos(example["text"])),))
        elif is_chat(example):
            document = self._render_chat(example)
        else:
            answer = [("assistant", example["completion"])] if "completion" in example else []
            document = Document((("user", self.without_bos(example["prompt"])), *answer))
        return document.map(_without_surrogates)

    def without_bos(self, text: str) -> str:
        """A text that was put through a template beforehand starts with the BOS that the tokenizer will add again."""
        return text.removeprefix(self._added_bos)

    @cached_property
    def _added_bos(self) -> str:
        tokenizer = self._tokenizer
        return tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""

    def check(self, example: Example) -> None:
        """Raise if the template cannot write a chat. Only the first with each pattern of turns is rendered."""
        turns = (
            (turn["role"], len(turn.get("tool_calls", ())), bool(turn["content"]), type(turn["content"]), *turn)
            for turn in messages_of(example)
        )
        pattern = hash((*example, *turns))
        if pattern not in self._checked:
            self._render_chat(example)
            self._checked.add(pattern)

    def notices(self) -> list[str]:
        """What the template has left out of the chats rendered so far, other than what is an error to leave out."""
        notices = []
        if unread := sorted(key for key in self._keys - STANDARD_KEYS if not self.reads(key)):
            notices.append(
                f"the chat template does not use these fields of the messages: {', '.join(map(repr, unread))}. "
                "Put what the model must see in `content`."
            )
        if self._drops_reasoning:
            notices.append(
                "the chat template does not write the reasoning of a chat's last answer, so it is not trained on. "
                "To train on it, use a template that writes it."
            )
        return notices

    def spells_special_token(self, example: Any) -> bool:
        """Whether a standardised example's own text holds a special token, which is then read as that token."""
        values = [example[name] for name in ("text", "prompt", "completion", "messages") if name in example]
        texts = (text for value in values for text in ([value] if isinstance(value, str) else map(text_of, value)))
        return any(map(self._special.search, texts))

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = self._tokenizer.added_tokens_decoder.values()
        return re.compile(trie(token.content for token in tokens if token.special))

    @cached_property
    def _as_served(self) -> Renderer:
        return Renderer(self._tokenizer, today=True) if self.prints_date and not self._today else self

    def last_question(self, example: Any) -> tuple[str, str, bool] | None:
        """(prompt as it would be served today, expected answer, whether it is a chat), if there is an answer."""
        document, chat = self._as_served.render(example), is_chat(example)
        for start, end in document.answers()[-1:]:
            answer = document.text[start:end]
            endings = (self.end_of_turn, *self.endings) if chat else (self._tokenizer.eos_token or "",)
            ending = next(filter(answer.endswith, endings), "")
            return document.text[:start], answer.removesuffix(ending), chat
        return None

    def prompt(self, example: Any) -> tuple[str, bool]:
        """(the text to generate from today, whether it is a chat), for an example with an answer or without."""
        example = standardise(example, prompts_alone=True)
        if question := self.last_question(example):
            return question[0], question[2]
        if not is_chat(example):
            return self.render(example).text, False
        messages = list(messages_of(example))
        while len(messages) > 1 and messages[-1]["role"] == "assistant":  # An unwanted answer.
            messages.pop()
        return _without_surrogates(self._as_served.apply(messages, True, **_keywords(example))), True

    def _render_chat(self, example: Mapping[str, Any]) -> Document:
        messages, keywords = messages_of(example), _keywords(example)
        chat = RenderedChat(self, messages, keywords)
        text = chat.text
        # Earlier answers inside a `prompt` are read, not written, so they cost what user text costs.
        n_read = first_answer(example)
        parts: list[tuple[str, str]] = []
        done = n_done = 0
        for i, start, end in chat.answers():
            if i >= n_read and is_answer(messages[i]):
                parts += _prompt_parts(text[done:start], messages[n_done:i], opening=not done)
                parts.append(("assistant", text[start:end]))
                done, n_done = end, i + 1
        parts += _prompt_parts(text[done:], messages[n_done:], opening=not done)
        if example.get("tools"):
            without_tools = self.apply(messages, False, **{**keywords, "tools": None})
            if without_tools == text:
                raise VocabXError(
                    "The model's chat template does not write the example's `tools`. Use a template that does "
                    "(chat_template=, or --chat-template FILE), or describe the tools in the system turn."
                )
            parts[:1] = _with_tools_apart(parts[0], without_tools, text)
        self._keys.update(*(message for message in messages if len(message) > 2 and message["role"] != "tool"))
        self._drops_reasoning |= reasoning_of(messages[-1]) not in text
        return Document(tuple(part for part in parts if part[1]))


def _keywords(example: Mapping[str, Any]) -> dict[str, Any]:
    keywords = dict(example.get("chat_template_kwargs") or {})
    return {**keywords, "tools": example["tools"]} if example.get("tools") else keywords


def _without_surrogates(text: str) -> str:
    """No tokenizer takes half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _LONE_SURROGATE.sub("\ufffd", text)
    return text


def _prompt_parts(text: str, messages: Sequence[Message], opening: bool) -> list[tuple[str, str]]:
    """Divide the text between two answers. The template's own words go with the message before them."""
    parts = []
    end, role = len(text), "user"
    for message in reversed(messages):
        role = {"system": "system", "developer": "system", "tool": "tool"}.get(message["role"], "user")
        start = text.rfind(text_of(message).strip(), 0, end)
        if start >= 0 and role != "system":
            parts.append((role, text[start:end]))
            end = start
    parts.append(("system" if opening and (parts or role == "system") else role, text[:end]))
    return parts[::-1]


def _with_tools_apart(first: tuple[str, str], without_tools: str, text: str) -> list[tuple[str, str]]:
    """Move the tools' definitions, where the template puts them in the opening part, to the tool role."""
    role, opening = first
    start = len(commonprefix([without_tools, text]))
    end = start + len(text) - len(without_tools)
    return [(role, opening[:start]), ("tool", opening[start:end]), (role, opening[max(start, end) :])]
