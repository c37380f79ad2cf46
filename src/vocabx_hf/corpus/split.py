"""Render the examples, drop the duplicates, and set a few aside to measure on."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.corpus.examples import Example, Transcript
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.reading.sources import NO_ANSWERS_ADVICE
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.rendering.roles import with_roles
from vocabx_hf.errors import VocabXError
from vocabx_hf.progress import track

T = TypeVar("T")

# A large corpus gives up this share, within limits that keep the measuring to seconds.
HELD_OUT_SHARE = 0.02
MAX_HELD_OUT = 2_000
_MAX_HELD_OUT_BYTES = 8 << 20
# A smaller corpus needs all its examples to learn from.
_FEWEST_TO_SPLIT = 50
# A saving is steady over this many examples, or over fewer if they hold this much text.
_ENOUGH_HELD_OUT = 50
_FEWEST_HELD_OUT = 10
_ENOUGH_BYTES = 100_000


@dataclass(frozen=True)
class Corpus:
    learning: DocumentStore
    """In the order of their digests, so the first are a fair sample and the order of the input does not matter."""
    held_out: DocumentStore
    n_examples: int
    n_duplicates: int
    n_spelling_special: int
    """Examples whose own text spells a special token."""
    markers: Sequence[str] = ()
    """What sets prompts and answers off in texts that were rendered beforehand."""
    guessed_marker: str = ""
    """The one before the answers, if only its place suggested it."""


def make_corpus(
    examples: Iterable[Any],
    eval_examples: Iterable[Any] | None,
    renderer: Renderer,
    seed: int,
    length: int | None = None,
    marker: str | None = None,
) -> Corpus:
    """`marker` is the option `response_marker`."""
    training = _Reading(examples, renderer, seed, "training", length, marker)
    if not training.has_answers:
        raise VocabXError(
            f"No training example has an answer, so nothing shows what the model writes. {NO_ANSWERS_ADVICE}"
        )
    documents = training.distinct
    if eval_examples is None:
        held_out = _held_out(documents)
        learning = documents[len(held_out) :]
    else:
        evaluation = _Reading(eval_examples, renderer, seed, "evaluation", None, marker)
        learning, held_out = documents, evaluation.distinct[~np.isin(evaluation.digests, training.digests)]
    n_duplicates = training.n_examples - len(documents)
    markers = sorted(training.markers)
    return Corpus(
        learning, held_out, training.n_examples, n_duplicates, training.n_spelling_special, markers, training.guessed
    )


def set_aside(examples: Sequence[T], key: Callable[[T], Any], seed: int) -> tuple[list[T], list[T]]:
    """(training examples, a tenth to judge the trained model on). Those with one `key` stay on one side."""
    digests = [_digest(seed, key(example)) for example in examples]
    distinct = sorted(set(digests))
    if len(distinct) < 2:
        raise VocabXError("One prompt cannot be both trained on and judged on. Give more, or --eval-data.")
    chosen = set(distinct[: min(-(-len(distinct) // 10), MAX_HELD_OUT)])
    pairs = list(zip(examples, digests, strict=True))
    training = [example for example, digest in pairs if digest not in chosen]
    held_out = [example for example, digest in pairs if digest in chosen]
    return training, held_out


def _digest(*parts: object) -> bytes:
    """Sorting by it shuffles examples in the same way on every run."""
    return hashlib.blake2b(" ".join(map(str, parts)).encode(errors="replace"), digest_size=8).digest()


def _held_out(documents: DocumentStore) -> DocumentStore:
    """2% of a large corpus. A small one gives up to a fifth, so that its figures rest on enough examples."""
    n = len(documents)
    enough = max(len(documents.head(_ENOUGH_BYTES)), _FEWEST_HELD_OUT)
    n_if_small = min(n // 5, enough, _ENOUGH_HELD_OUT) if n >= _FEWEST_TO_SPLIT else 0
    return documents[: min(max(int(HELD_OUT_SHARE * n), n_if_small), MAX_HELD_OUT)].head(_MAX_HELD_OUT_BYTES)


class _Reading:
    def __init__(
        self, examples: Iterable[Any], renderer: Renderer, seed: int, name: str, length: int | None, marker: str | None
    ) -> None:
        if isinstance(examples, (str, bytes, PathLike, Mapping)) or not isinstance(examples, Iterable):
            raise VocabXError(
                f"The {name} data is a single {type(examples).__name__}. Pass an iterable of examples, such as "
                "a list or one split of a data set."
            )
        self.n_examples = self.n_spelling_special = 0
        self._has_text = self.has_answers = False
        self._digests = bytearray()
        self.markers: set[str] = set()
        self.guessed = ""
        parsed = _parsed(track(_unbatched(examples), "Reading examples", length), name)
        store = DocumentStore.of(self._render(with_roles(parsed, renderer, marker), renderer, seed, name))
        if not self._has_text:
            raise VocabXError(
                f"The {name} data is empty: it has no example with any text. Check the path and the split."
            )
        self.digests: NDArray[np.uint64]
        self.digests, firsts = np.unique(np.frombuffer(self._digests, "<u8"), return_index=True)
        self.distinct = store[firsts]

    def _render(self, examples: Iterable[Example], renderer: Renderer, seed: int, name: str) -> Iterator[Document]:
        for example in examples:
            self.n_examples += 1
            with _naming(self.n_examples, name):
                document = renderer.render(example)
            text = document.text
            self._digests += _digest(seed, text, *document.image_digests)
            self._has_text = self._has_text or bool(text.strip())
            self.has_answers = self.has_answers or bool(document.written())
            if isinstance(example, Transcript):
                self.markers.update(example.markers)
                self.guessed = example.markers[-1] if example.is_guessed else self.guessed
            else:
                self.n_spelling_special += renderer.spells_special_token(example)
            yield document


def _parsed(rows: Iterable[Any], name: str) -> Iterator[Example]:
    for number, row in enumerate(rows, 1):
        with _naming(number, name):
            example = parse_example(row)
        yield example


@contextmanager
def _naming(number: int, name: str) -> Iterator[None]:
    try:
        yield
    except VocabXError as error:
        raise VocabXError(f"Example {number} of the {name} data: {error}") from error


def _unbatched(examples: Iterable[Any]) -> Iterator[Any]:
    """As in `tokenizers`, an item may be a batch. A list of messages is one chat."""
    for item in examples:
        if isinstance(item, (str, bytes, Mapping, Example)) or not isinstance(item, Iterable):
            yield item
        elif (batch := list(item)) and isinstance(batch[0], Mapping) and "role" in batch[0]:
            yield {"messages": batch}
        else:
            yield from batch
