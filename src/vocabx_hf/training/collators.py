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

_MARKER_NAME = re.compile(r"marker|template|response|instruction|answer|assistant|header|_ids$", re.IGNORECASE)
_CHECKED_EXAMPLES = 256


@dataclass(frozen=True)
class Marker:
    text: str
    store_ids: Callable[[list[int]], None] | None = None
    """Gives the collator other ids for the text. A collator that holds the text itself needs none."""


def find_markers(collator: Any, tokenizer: FastTokenizer, texts: Sequence[str]) -> list[Marker]:
    """The texts and the ids that a collator holds, if they are named like markers or occur in `texts`."""
    markers = []
    for name, value, store in _variables(collator):
        ids = value.tolist() if isinstance(value, torch.Tensor) and value.ndim == 1 else value
        if isinstance(value, str):
            text, store_ids = value, None
        elif isinstance(ids, (list, tuple)) and all(type(i) is int and 0 <= i < len(tokenizer) for i in ids):
            text, store_ids = (
                tokenizer.backend_tokenizer.decode(ids, False),
                functools.partial(_store_ids, value, store),
            )
        else:
            continue
        occurs, is_named = any(text in each for each in texts), bool(_MARKER_NAME.search(name))
        if store_ids:
            is_marker = (is_named or (occurs and len(ids) > 1)) and not holds_ids(name)
        else:
            is_marker = occurs and (is_named or not text.isidentifier())  # Not a column's name, or a setting.
        if text and is_marker:
            markers.append(Marker(text, store_ids))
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
    if n_examples:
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


def _variables(collator: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """(name, value, setter) of an object's attributes, and of the variables that its code can see."""
    namespace = getattr(collator, "__dict__", {})
    if isinstance(collator, functools.partial):
        namespace = collator.keywords
        yield from _variables(collator.func)
    elif inspect.ismethod(collator):
        yield from _variables(collator.__self__)
    elif inspect.isfunction(collator):
        for name, cell in zip(collator.__code__.co_freevars, collator.__closure__ or (), strict=True):
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        for name in sorted(_global_names(collator.__code__) & collator.__globals__.keys()):
            yield name, collator.__globals__[name], functools.partial(collator.__globals__.__setitem__, name)
    elif collator is not None:
        yield from _variables(type(collator).__call__) if inspect.isfunction(type(collator).__call__) else ()
        for name, value in vars(type(collator)).items():
            if name not in namespace and not name.startswith("__"):
                yield name, value, functools.partial(setattr, collator, name)
    for name, value in namespace.items():
        yield name, value, functools.partial(namespace.__setitem__, name)


def _global_names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
