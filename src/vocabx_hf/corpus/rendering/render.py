"""Render examples through the model's own chat template, as TRL does, and say which role each part is in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple

from vocabx_hf.corpus.documents import Document
from vocabx_hf.corpus.examples import Chat, Example, Pair, Transcript
from vocabx_hf.corpus.examples.images import LazyImage
from vocabx_hf.corpus.examples.messages import STANDARD_KEYS, Message, reasoning_of, text_of
from vocabx_hf.corpus.rendering.template import ChatTemplate
from vocabx_hf.corpus.rendering.turns import RenderedChat
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer, Processor
from vocabx_hf.tokenizer.loading import tokenizer_of
from vocabx_hf.tokenizer.patterns import trie

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

# Each image is decoded and resized to be counted, and most of one data set's are alike in size.
_N_IMAGE_EXAMPLES = 16


class Question(NamedTuple):
    """What a model is asked, as it would be served today."""

    prompt: str
    is_chat: bool
    """Whether the prompt has been through the chat template, and so gets no more special tokens."""
    reference: str = ""
    images: Sequence[LazyImage] = ()


class Renderer(ChatTemplate):
    def __init__(self, tokenizer: FastTokenizer, *, today: bool = False) -> None:
        super().__init__(tokenizer, today=today)
        self._keys: set[str] = set()
        self._drops_reasoning = False
        self._checked: set[int] = set()

    def render(self, example: Example) -> Document:
        if isinstance(example, Chat):
            document = self._render_chat(example)
        elif isinstance(example, Pair):
            answer = [] if example.completion is None else [("assistant", example.completion)]
            document = Document((("user", self.without_bos(example.prompt)), *answer))
        elif isinstance(example, Transcript):
            parts = [("system", example.system)]
            for prompt, written, ending in example.exchanges:
                parts += [("user", prompt), ("assistant", written + ending)]
            document = Document(tuple(part for part in (*parts, ("user", example.tail)) if part[1]))
        else:
            document = Document((("text", self.without_bos(example.texts()[0])),))
        return document.map(_without_surrogates)

    @property
    def eos(self) -> str:
        return self._tokenizer.eos_token or ""

    def without_bos(self, text: str) -> str:
        """A text that was put through a template beforehand starts with the BOS that the tokenizer will add again."""
        return text.removeprefix(self._added_bos)

    @cached_property
    def _added_bos(self) -> str:
        tokenizer = self._tokenizer
        return tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""

    def check(self, example: Chat) -> None:
        """Raise if the template cannot write a chat. Only the first with each pattern of turns is rendered."""
        turns = (
            (turn["role"], len(turn.get("tool_calls", ())), bool(turn["content"]), type(turn["content"]), *turn)
            for turn in example.messages
        )
        pattern = hash((example.n_prompt is None, *example.keywords, *turns))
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

    def spells_special_token(self, example: Example) -> bool:
        """Whether an example's own text holds a special token, which is then read as that token."""
        return any(map(self._special.search, example.texts()))

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = self._tokenizer.added_tokens_decoder.values()
        return re.compile(trie(token.content for token in tokens if token.special))

    @cached_property
    def _as_served(self) -> Renderer:
        return Renderer(self._tokenizer, today=True) if self.prints_date and not self._today else self

    def question(self, example: Example) -> Question:
        """The prompt of an example's last answer, with that answer; or else all of the example as a prompt."""
        is_chat = isinstance(example, Chat)
        if isinstance(example, Chat) and not example.has_answer:
            asked = example.unanswered()
            prompt = self._as_served.apply(asked.messages, True, **asked.keywords)
            return Question(_without_surrogates(prompt), True, "", asked.images)
        document = self._as_served.render(example)
        if not document.answers():
            return Question(document.text, is_chat)
        start, end = document.answers()[-1]
        answer = document.text[start:end]
        endings = (self.end_of_turn, *self.endings) if is_chat else (self.eos,)
        if isinstance(example, Transcript):
            endings = (example.exchanges[-1].ending,)
        ending = next(filter(answer.endswith, endings), "")
        return Question(document.text[:start], is_chat, answer.removesuffix(ending), example.images)

    def _render_chat(self, example: Chat) -> Document:
        messages, keywords = example.messages, example.keywords
        if example.images and not self.writes_images:
            raise VocabXError(
                f"The example holds the image {example.images[0]}, and this model's chat template has no place for "
                "one. Use a model that reads images, or take them out of the data."
            )
        chat = RenderedChat(self, messages, keywords)
        text = chat.text
        # Earlier answers inside a `prompt` are read, not written, so they cost what user text costs.
        written = set(example.answer_numbers)
        parts: list[tuple[str, str]] = []
        done = n_done = 0
        for i, start, end in chat.answers():
            if i in written:
                parts += _prompt_parts(text[done:start], messages[n_done:i], opening=not done)
                parts.append(("assistant", text[start:end]))
                done, n_done = end, i + 1
        parts += _prompt_parts(text[done:], messages[n_done:], opening=not done)
        if example.tools:
            without_tools = self.apply(messages, False, **{**keywords, "tools": None})
            if without_tools == text:
                raise VocabXError(
                    "The model's chat template does not write the example's `tools`. Use a template that does "
                    "(chat_template=, or --chat-template FILE), or describe the tools in the system turn."
                )
            parts[:1] = _with_tools_apart(parts[0], without_tools, text)
        self._keys.update(*(message for message in messages if len(message) > 2 and message["role"] != "tool"))
        self._drops_reasoning |= reasoning_of(messages[-1]) not in text
        digests = tuple(image.digest for image in example.images)
        return Document(tuple(part for part in parts if part[1]), digests)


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


def image_tokens_per_example(processor: Processor, examples: Iterable[Example]) -> float:
    """What a processor writes beyond the template's placeholders. No vocabulary shortens it, yet it has a cost."""
    if not hasattr(processor, "image_processor"):
        return 0
    tokenizer = tokenizer_of(processor)
    sample = list(islice(examples, _N_IMAGE_EXAMPLES))
    renderer, n_added = Renderer(tokenizer), 0
    for example in sample:
        if example.images:
            text = renderer.render(example).text
            images = [image.open() for image in example.images]
            (ids,) = processor(text=[text], images=[images], add_special_tokens=False)["input_ids"]
            n_added += len(ids) - len(tokenizer.encode(text, add_special_tokens=False))
    return n_added / max(len(sample), 1)
