"""A script's collator may find the answer by a marker, such as the ids of "### Answer:". Keep that working."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, FastTokenizer
from vocabx_hf.tokenizer.loading import holds_ids
from vocabx_hf.training import upstream

_MARKER_NAME = re.compile(r"marker|template|response|instruction|answer|assistant|header", re.IGNORECASE)
_CHECKED_EXAMPLES = 256


@dataclass(frozen=True)
class Marker:
    text: str
    store_ids: Callable[[list[int]], None] | None = None
    """Gives the collator other ids for the text. A collator that holds the text itself needs none."""


def find_markers(collator: Any, tokenizer: FastTokenizer, texts: Sequence[str]) -> list[Marker]:
    """The texts and the ids that a collator holds under a marker's name, and that occur in `texts`."""
    markers = []
    for name, value, store in _attributes(collator):
        if not _MARKER_NAME.search(name) or holds_ids(name):
            continue
        ids = value.tolist() if isinstance(value, torch.Tensor) and value.ndim == 1 else value
        if isinstance(value, str):
            marker = Marker(value)
        elif isinstance(ids, (list, tuple)) and all(type(i) is int and 0 <= i < len(tokenizer) for i in ids):
            marker = Marker(tokenizer.backend_tokenizer.decode(ids, False), functools.partial(_store_ids, value, store))
        else:
            continue
        if marker.text and any(marker.text in text for text in texts):
            markers.append(marker)
    return markers


def update_markers(markers: Sequence[Marker], tokenizer: FastTokenizer) -> None:
    for marker in markers:
        if marker.store_ids:
            marker.store_ids(tokenizer.encode(marker.text, add_special_tokens=False))


def check_has_labels(trainer: AnyTrainer) -> None:
    """Collate the first examples as training will. Without labels, it would run to its end and learn nothing."""
    collate, n_examples = upstream.collator_of(trainer), 0
    with torch.random.fork_rng(devices=[]):
        for example in islice(trainer.train_dataset, _CHECKED_EXAMPLES):
            n_examples += 1
            batch = collate([example])
            if "labels" not in batch or (torch.as_tensor(batch["labels"]) != -100).any():
                return
    if not n_examples:
        raise VocabXError(
            "No example is left to train on. TRL drops those whose answer lies beyond max_length: raise it."
        )
    raise VocabXError(
        f"None of the first {n_examples} examples has a label, so the model would learn nothing. If the collator "
        "looks for a marker, keep its text or its ids in an attribute such as `response_template`, and pass the "
        "collator as the trainer is made. Otherwise check that max_length leaves room for the answers."
    )


def _store_ids(old: Any, store: Callable[[Any], None], ids: list[int]) -> None:
    if isinstance(old, list):
        old[:] = ids
    else:
        store(old.new_tensor(ids) if isinstance(old, torch.Tensor) else tuple(ids))


def _attributes(collator: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """(name, value, setter) of what a collator holds openly: an object's attributes, or a partial's keywords."""
    if isinstance(collator, functools.partial):
        keywords = collator.keywords
        yield from ((name, value, functools.partial(keywords.__setitem__, name)) for name, value in keywords.items())
        return
    holder = collator.__self__ if inspect.ismethod(collator) else collator
    for name, value in {**vars(type(holder)), **getattr(holder, "__dict__", {})}.items():
        yield name, value, functools.partial(setattr, holder, name)
