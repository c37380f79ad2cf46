"""Which prompts a model was trained on, kept without their text, so that none of them counts as held out."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vocabx_hf.corpus.examples import Chat, Example
from vocabx_hf.corpus.examples.messages import calls_of, parts_of, text_of
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.folders import SEEN_FILE

# With four bytes, about one new prompt in 500 is taken for one of a million seen, and merely goes unscored. Any one
# digest fits countless texts, so the list gives no prompt away, although it can confirm a guess at a whole one.
_DIGEST = np.dtype("<u4")
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>")


class PromptKey(NamedTuple):
    """Digests of what an example asks before its last answer, whatever its shape, its case and its spacing."""

    request: int
    """Without the system prompt and the tools."""
    whole: int

    @classmethod
    def of(cls, example: Example) -> PromptKey:
        if not isinstance(example, Chat):
            return cls(*[_digest(example.texts()[0])] * 2)
        asked = example.unanswered()
        return next(_keys_before(asked, [len(asked.messages)]))

    @classmethod
    def of_turns(cls, example: Example) -> Iterator[PromptKey]:
        """The key of each of `example.turns()`."""
        if isinstance(example, Chat):
            return _keys_before(example, example.answer_numbers)
        return map(cls.of, example.turns())


def _keys_before(chat: Chat, numbers: Sequence[int]) -> Iterator[PromptKey]:
    """The key of the messages before each of these places. The hashes run on, so a long chat is read once."""
    setting = [json.dumps(tool, sort_keys=True, default=str) for tool in chat.tools]
    texts: list[str] = []
    n_images = 0
    request, whole = _hash(), _hash(setting)
    for start, end in pairwise([0, *numbers]):
        for turn in chat.messages[start:end]:
            calls = [json.dumps(call, sort_keys=True, default=str) for call in calls_of(turn)]
            added = [text_of(turn), *calls]
            is_setting = turn["role"] in ("system", "developer")
            (setting if is_setting else texts).extend(added)
            n_new_images = sum(part["type"] == "image" for part in parts_of(turn))
            n_images += n_new_images
            if is_setting or n_new_images:  # These come before the texts, so the hashes start again.
                asked = [*(image.digest for image in chat.images[:n_images]), *texts]
                request = _hash(asked)
                whole = _hash(setting + asked)
            else:
                for each in (request, whole):
                    each.update(_folded("".join(added)))
        yield PromptKey(_number(request), _number(whole))


def requests_tell_apart(keys: Collection[PromptKey]) -> bool:
    """They do not where each example has its document in the system prompt, and all ask the same of it."""
    return len({key.request for key in keys}) > len({key.whole for key in keys}) / 2


@dataclass(frozen=True, eq=False)
class SeenPrompts:
    digests: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, _DIGEST))
    """Sorted."""

    @classmethod
    def of(cls, examples: Iterable[Example], renderer: Renderer) -> SeenPrompts:
        """The prompt of each answer, and each example as one text, which is how a `formatting_func` gives it."""
        keys: set[PromptKey] = set()
        digests = set()
        for example in examples:
            keys.update(PromptKey.of_turns(example))
            digests.add(_digest_as_text(example, renderer))
        digests.update(key.whole for key in keys)
        if requests_tell_apart(keys):
            digests.update(key.request for key in keys)
        return cls(np.array(sorted(digests), _DIGEST))

    @classmethod
    def load(cls, name: str) -> SeenPrompts:
        """Empty for a model that has no such list, as one on the Hub has not."""
        path = Path(name, SEEN_FILE)
        return cls(np.fromfile(path, _DIGEST)) if name and path.is_file() else cls()

    def save(self, folder: Path) -> None:
        (folder / SEEN_FILE).write_bytes(self.digests.tobytes())

    def __bool__(self) -> bool:
        return bool(len(self.digests))

    def __or__(self, other: SeenPrompts) -> SeenPrompts:
        return SeenPrompts(np.union1d(self.digests, other.digests))

    def has_prompt(self, example: Example) -> bool:
        return any(map(self._has, PromptKey.of(example)))

    def has_text(self, example: Example, renderer: Renderer) -> bool:
        return bool(self) and self._has(_digest_as_text(example, renderer))

    def _has(self, digest: int) -> bool:
        at = np.searchsorted(self.digests, _DIGEST.type(digest))
        return bool(at < len(self.digests) and self.digests[at] == digest)


def _digest_as_text(example: Example, renderer: Renderer) -> int:
    document = renderer.render(example)
    return _digest(_SPECIAL_TOKEN.sub("", document.text) + "".join(document.image_digests))


def _digest(text: str) -> int:
    return _number(_hash([text]))


def _hash(texts: Sequence[str] = ()) -> hashlib.blake2b:
    return hashlib.blake2b(_folded("".join(texts)), digest_size=_DIGEST.itemsize)


def _folded(text: str) -> bytes:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).encode(errors="replace")


def _number(hashed: hashlib.blake2b) -> int:
    return int.from_bytes(hashed.digest(), "little")
