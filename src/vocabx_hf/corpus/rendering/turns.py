"""Find each answer in a rendered chat, and check that the template wrote every message."""

import re
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from vocabx_hf.corpus.documents import Span
from vocabx_hf.corpus.examples.messages import Message, calls_of, reasoning_of, text_of
from vocabx_hf.corpus.rendering.template import ChatTemplate
from vocabx_hf.errors import VocabXError

# Letters and digits pass unchanged through `tojson`, `trim` and their like.
_MARK = re.compile(r"VocabXMark(\d+)([SE])")
_FEW_MESSAGES = 8


class RenderedChat:
    def __init__(self, template: ChatTemplate, messages: Sequence[Message], keywords: Mapping[str, Any]) -> None:
        self._template, self._messages, self._keywords = template, messages, keywords
        self.text = template.apply(messages, **keywords)
        self._words = list(map(_words_of, messages))
        self._spans = self._locate()
        self._lead_ins: dict[Any, str] = {}
        if any(len(calls_of(message)) > 1 for message in messages):
            self._check_each_call()

    def answers(self) -> Iterator[tuple[int, int, int]]:
        """(index, start, end) of each assistant message, from the end of its header through what ends its turn."""
        limits = [len(self.text)]
        for message, span in zip(self._messages[:0:-1], self._spans[:0:-1], strict=True):
            limits.append(span[0] if span and not calls_of(message) else limits[-1])
        done, late = 0, None
        for i, (message, span, limit) in enumerate(zip(self._messages, self._spans, reversed(limits), strict=True)):
            if message["role"] != "assistant":
                done = max(done, span[1]) if span else done
                if late and done <= late[1][0] <= limit:
                    done = self._answer_end({}, late[1][0], late[1], limit)
                    yield late[0], late[1][0], done
                continue
            # Gemma 4 writes the words beside a call after the call's result.
            late = (i, span) if span and span[0] > limit else None
            span = span if span and done <= span[0] <= limit else None
            start = self._answer_start(i, done, span)
            done = self._answer_end(message, start, span, max(limit, start))
            yield i, start, done

    def _locate(self) -> list[Span | None]:
        """Where each message's words are. Short words may also be in the template's own, so those are marked."""
        text, words = self.text, self._words
        are_unique = (
            text.count(each) == 1 if each else calls_of(message)
            for message, each in zip(self._messages, words, strict=True)
        )
        if len(words) <= _FEW_MESSAGES and all(are_unique):
            return [(text.index(each), text.index(each) + len(each)) if each else None for each in words]
        marked = self._template.apply([_marked(*each) for each in enumerate(self._messages)], **self._keywords)
        edges: dict[tuple[int, str], int] = {}
        n_marked = 0
        for match in _MARK.finditer(marked):
            edges.setdefault((int(match[1]), match[2]), match.start() - n_marked)
            n_marked += len(match[0])
        is_exact, done = _MARK.sub("", marked) == text, 0
        spans: list[Span | None] = []
        for i, each in enumerate(words):
            span = None
            if (i, "S") in edges and (i, "E") in edges:
                start = edges[i, "S"] if is_exact else text.find(each, done)
                end = edges[i, "E"] if is_exact else start + len(each)
                if start >= 0:
                    span, done = (start, end), end
            elif each:
                self._check_is_reasoning(i)
            spans.append(span)
        return spans

    def _check_each_call(self) -> None:
        """Some templates write only a message's first call. Its tool's name, in the result, may pass for the next."""
        names: list[str] = []
        chat = []
        for message in self._messages:
            calls = []
            for call in message.get("tool_calls", ()):
                calls.append({**call, "function": {**call["function"], "name": f"VocabXMark{len(names)}S"}})
                names.append(call["function"]["name"])
            chat.append({**message, "tool_calls": calls} if calls else message)
        written = {int(number) for number, _ in _MARK.findall(self._template.apply(chat, **self._keywords))}
        if missing := [name for number, name in enumerate(names) if number not in written]:
            raise _unwritten(f"the tool call to {missing[0]!r}")

    def _check_is_reasoning(self, i: int) -> None:
        """gpt-oss takes the words beside a call for reasoning, which it writes until the model has answered."""
        message = self._messages[i]
        if calls_of(message):
            so_far = [*self._messages[:i], _marked(i, message)]
            if _MARK.search(self._template.apply(so_far, **self._keywords)):
                return
        what = "the words beside the tool call in" if calls_of(message) else "the content of"
        raise _unwritten(f"{what} message {i + 1} ({message['role']})")

    def _answer_start(self, i: int, done: int, span: Span | None) -> int:
        text, message = self.text, self._messages[i]
        if 0 < i == len(self._messages) - 1:
            prompt = self._template.apply(self._messages[:i], True, **self._keywords)
            if len(prompt) >= done and text.startswith(prompt):
                return len(prompt)
        lead_in = self._lead_in(i)
        n_agreed = len(commonprefix([lead_in, text[done : done + len(lead_in)]]))
        if n_agreed < len(lead_in):  # The prompt opens a thinking block, say, and this answer has none.
            reasoning = reasoning_of(message)
            if span and not calls_of(message) and not (reasoning and reasoning in text[done : span[0]]):
                return span[0]
            cut = (match for match in self._template.marker.finditer(lead_in) if match.end() > n_agreed)
            n_agreed = min([n_agreed, *(match.start() for match in cut)])
        return min(done + n_agreed, span[0]) if span else done + n_agreed

    def _lead_in(self, i: int) -> str:
        """What a generation prompt holds after the message before this one."""
        messages = self._messages
        role = messages[i - 1]["role"] if i else None
        key = role, messages[i - 1].get("tool_call_id")
        if key not in self._lead_ins:
            # Rendering the whole chat up to each answer would take quadratic time.
            chat = [message for message in messages[:1] if message["role"] == "system"]
            chat.append({"role": "user", "content": "?"})
            if role == "tool":
                caller = next((j for j in range(i - 1, -1, -1) if messages[j]["role"] != "tool"), 0)
                chat += messages[caller:i]
            chat[-1] = _marked(0, {**chat[-1], "content": "?"})
            lead_in = _MARK.split(self._template.apply(chat, True, **self._keywords))[-1]
            if role not in ("user", "tool", "system", "developer"):  # Any turn before this one is closed already.
                marker = self._template.marker.search(lead_in)
                lead_in = lead_in[marker.end() :] if marker else lead_in
            self._lead_ins[key] = lead_in
        return self._lead_ins[key]

    def _answer_end(self, message: Message, start: int, span: Span | None, limit: int) -> int:
        text, at = self.text, start
        for function in calls_of(message):
            # The words may come before the calls or after them, and may name the tool themselves.
            found = text.find(function["name"], at, limit)
            if span and span[0] <= found < span[1]:
                found = text.find(function["name"], span[1], limit)
            if found < 0:
                raise _unwritten(f"the tool call to {function['name']!r}")
            at = found + len(function["name"])
        at = max(at, span[1]) if span else at
        ends = [
            (found, found + len(each)) for each in self._template.endings if (found := text.find(each, at, limit)) >= 0
        ]
        if ends:
            return min(ends, key=lambda end: end[0])[1]
        return limit if limit == len(text) or not span else at


def _unwritten(what: str) -> VocabXError:
    return VocabXError(
        f"The model's chat template does not write {what}. Use a template that does (chat_template=, or "
        "--chat-template FILE), or take it out of the example."
    )


def _words_of(message: Message) -> str:
    """What a template must write of a message. It may drop an answer's reasoning, and trim the rest."""
    text = text_of(message)
    return (text.rpartition("</think>")[2] if message["role"] == "assistant" else text).strip()


def _marked(i: int, message: Message) -> Message:
    content = message.get("content")
    words = _words_of(message)
    start, end = f"VocabXMark{i}S", f"VocabXMark{i}E"
    if not words and (message["role"] not in ("user", "tool") or not isinstance(content, str)):
        return message
    if isinstance(content, str):
        before, _, after = content.rpartition(words) if words else (content, "", "")
        return {**message, "content": f"{before}{start}{words}{end}{after}"}
    parts = list(content or ())
    texts = [n for n, part in enumerate(parts) if (part.get("text") or "").strip()]
    first, last = texts[0], texts[-1]
    parts[first] = {**parts[first], "text": re.sub(r"(?=\S)", start, parts[first]["text"], count=1)}
    kept = parts[last]["text"].rstrip()
    parts[last] = {**parts[last], "text": kept + end + parts[last]["text"][len(kept) :]}
    return {**message, "content": parts}
