"""An example once it has been parsed: plain text, a prompt with its completion, a chat, or a transcript.

`shapes` parses a row, in any known shape, into one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vocabx_hf.corpus.examples.images import LazyImage
from vocabx_hf.corpus.examples.messages import Message, is_answer, parts_of, text_of


@dataclass(frozen=True, kw_only=True)
class Example(ABC):
    images: Sequence[LazyImage] = ()
    """A chat has one for each part of the type `image`, in order."""
    unused: Sequence[str] = field(default=(), compare=False)
    """The given columns that hold something, and do not reach the model."""
    is_preferred: bool = field(default=False, compare=False)
    """Whether it was a preference pair, of which the rejected answer was taken out."""
    is_unwanted: bool = field(default=False, compare=False)
    """Whether its answer was marked as a bad one, and so was taken out."""
    is_unfinished: bool = field(default=False, compare=False)
    """Whether a model's answer was cut off, so that its end is no place to stop."""
    learnt_spans: Sequence[tuple[int, int]] = field(default=(), compare=False)
    """If there are any, only the tokens that touch these parts of the last answer, as rendered, are learnt."""

    @property
    @abstractmethod
    def has_answer(self) -> bool:
        """Whether it holds anything to train on."""

    @abstractmethod
    def texts(self) -> list[str]:
        """Its own words, without any template's."""

    @abstractmethod
    def to_row(self) -> dict[str, Any]:
        """The columns as TRL reads them, but for images."""

    @property
    def has_empty_answer(self) -> bool:
        return False

    @property
    def awaits_answer(self) -> bool:
        return False

    def unanswered(self) -> Example:
        return self

    def answered(self, text: str) -> Example:
        return self

    def with_answers(self, texts: Sequence[str | None]) -> Example:
        """With another text for each of its `turns`. None leaves an answer as it is."""
        return self.answered(texts[0]) if texts and texts[0] is not None else self

    def turns(self) -> Iterator[Example]:
        """For each answer, the example as it stood when that answer had just been written."""
        return iter(())


@dataclass(frozen=True)
class PlainText(Example):
    text: str

    @property
    def has_answer(self) -> bool:
        return True

    def texts(self) -> list[str]:
        return [self.text]

    def to_row(self) -> dict[str, Any]:
        return {"text": self.text}


@dataclass(frozen=True)
class Pair(Example):
    """A prompt and its completion, which are joined as they are."""

    prompt: str
    completion: str | None = None

    @property
    def has_answer(self) -> bool:
        return self.completion is not None

    @property
    def has_empty_answer(self) -> bool:
        return self.completion is not None and not self.completion.strip()

    @property
    def awaits_answer(self) -> bool:
        return self.completion is None

    def texts(self) -> list[str]:
        return [self.prompt, self.completion or ""]

    def to_row(self) -> dict[str, Any]:
        if self.completion is None:
            return {"prompt": self.prompt}
        return {"prompt": self.prompt, "completion": self.completion}

    def turns(self) -> Iterator[Example]:
        if self.has_answer:
            yield self

    def unanswered(self) -> Pair:
        return replace(self, completion=None)

    def answered(self, text: str) -> Pair:
        return replace(self, completion=text)


class Exchange(NamedTuple):
    prompt: str
    answer: str
    ending: str
    """The token that ends the answer, if the text has it."""


@dataclass(frozen=True)
class Transcript(Example):
    """A plain text whose prompts and answers have been found again."""

    exchanges: Sequence[Exchange]
    system: str = ""
    tail: str = ""
    markers: Sequence[str] = ()
    """What sets its parts off, if no chat template does."""
    is_guessed: bool = False
    """Whether the marker before the answer was chosen only by its place."""

    @property
    def has_answer(self) -> bool:
        return True

    def texts(self) -> list[str]:
        """All before the last answer, and the rest."""
        *earlier, last = self.exchanges
        return [self.system + "".join(map("".join, earlier)) + last.prompt, last.answer + last.ending + self.tail]

    def to_row(self) -> dict[str, Any]:
        return {"text": "".join(self.texts())}

    def turns(self) -> Iterator[Example]:
        so_far = ""
        for exchange in self.exchanges:
            yield replace(self, exchanges=[exchange._replace(prompt=so_far + exchange.prompt)], tail="")
            so_far += "".join(exchange)

    def unanswered(self) -> Pair:
        return Pair(self.texts()[0])

    def answered(self, text: str) -> Transcript:
        return self.with_answers([*[None] * (len(self.exchanges) - 1), text])

    def with_answers(self, texts: Sequence[str | None]) -> Transcript:
        pairs = zip(self.exchanges, texts, strict=True)
        return replace(self, exchanges=[each if text is None else each._replace(answer=text) for each, text in pairs])


@dataclass(frozen=True)
class Chat(Example):
    messages: Sequence[Message]
    n_prompt: int | None = None
    """How many of the messages came as a `prompt`. Answers among those are only read."""
    tools: Sequence[Any] = ()
    template_keywords: Mapping[str, Any] = field(default_factory=dict)

    @property
    def answer_numbers(self) -> list[int]:
        """The places in `messages` of the answers to learn. A greeting that opens the chat is none."""
        first = min(len(self.messages) - 1, 1) if self.n_prompt is None else self.n_prompt
        return [i for i in range(first, len(self.messages)) if is_answer(self.messages[i])]

    @property
    def has_answer(self) -> bool:
        return bool(self.answer_numbers)

    @property
    def has_empty_answer(self) -> bool:
        answers = filter(is_answer, self.messages[self.n_prompt or 0 :])
        # OLMo's data holds its calls as text, under `function_calls`.
        return not all(
            text_of(each).strip() or each.get("tool_calls") or each.get("function_calls") for each in answers
        )

    @property
    def awaits_answer(self) -> bool:
        return not self.has_answer or self.messages[-1]["role"] != "assistant"

    @property
    def system_turn(self) -> Message | None:
        return self.messages[0] if self.messages[0]["role"] in ("system", "developer") else None

    def with_system_turn(self, turn: Message) -> Chat:
        """As it is, if it has one."""
        if self.system_turn:
            return self
        n_prompt = None if self.n_prompt is None else self.n_prompt + 1
        return replace(self, messages=[turn, *self.messages], n_prompt=n_prompt)

    @property
    def keywords(self) -> dict[str, Any]:
        """What the chat template is given beside the messages."""
        return {**self.template_keywords, "tools": list(self.tools)} if self.tools else dict(self.template_keywords)

    def texts(self) -> list[str]:
        return [text_of(message) for message in self.messages]

    def to_row(self) -> dict[str, Any]:
        messages = list(self.messages)
        row: dict[str, Any] = {"messages": messages}
        if self.n_prompt is not None:
            row = {"prompt": messages[: self.n_prompt], "completion": messages[self.n_prompt :]}
        if self.tools:
            row["tools"] = list(self.tools)
        if self.template_keywords:
            row["chat_template_kwargs"] = self.template_keywords
        return row

    def turns(self) -> Iterator[Example]:
        return (replace(self.first(number + 1), n_prompt=number) for number in self.answer_numbers)

    def first(self, n_messages: int) -> Chat:
        messages = self.messages[:n_messages]
        n_images = sum(part["type"] == "image" for message in messages for part in parts_of(message))
        n_prompt = None if self.n_prompt is None or self.n_prompt >= n_messages else self.n_prompt
        return replace(self, messages=messages, n_prompt=n_prompt, images=self.images[:n_images])

    def unanswered(self) -> Chat:
        """Without the answer that ends it."""
        n_messages = len(self.messages)
        while n_messages > (self.n_prompt or 1) and self.messages[n_messages - 1]["role"] == "assistant":
            n_messages -= 1
        return replace(self.first(n_messages), n_prompt=n_messages)

    def answered(self, text: str) -> Chat:
        asked = self.unanswered()
        return replace(asked, messages=[*asked.messages, {"role": "assistant", "content": text}])

    def with_answers(self, texts: Sequence[str | None]) -> Chat:
        messages = list(self.messages)
        for number, text in zip(self.answer_numbers, texts, strict=True):
            if text is not None:
                messages[number] = {"role": "assistant", "content": text}
        return replace(self, messages=messages)
