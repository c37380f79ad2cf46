"""Translate the token ids that configs, modules and collators hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import GenerationConfig, PretrainedConfig

from vocabx_hf.errors import VocabXError
from vocabx_hf.tokenizer.byte_level import base_ids_of_all
from vocabx_hf.tokenizer.loading import WORD_RULES, holds_ids, sequences_in

Edit = tuple[Any, str, Any]
"""(object, attribute, new value)."""


class _Occurrence(NamedTuple):
    """Where a base token stands in a token of the new vocabulary."""

    new_id: int
    is_first: bool
    old_ids: list[int]
    """From that base token to the new token's end."""


@dataclass(frozen=True)
class Translator:
    base: Tokenizer
    new: Tokenizer

    def edits(self, holder: Any) -> Iterator[Edit]:
        """The changes that an object's attributes need. Nothing is changed yet, so an error leaves it whole."""
        is_config = isinstance(holder, (PretrainedConfig, GenerationConfig))
        for name, value in getattr(holder, "__dict__", {}).items():
            is_list = isinstance(value, (list, tuple))
            if isinstance(value, PretrainedConfig) and is_config:
                yield from self.edits(value)
            elif value is None or isinstance(value, bool):
                continue
            elif name in WORD_RULES:
                yield holder, name, self._rule(name, value) or None
            elif (holds_ids(name) or name == "padding_idx") and isinstance(value, int):
                yield holder, name, self._id(value, name)
            elif is_list and (holds_ids(name) or (is_config and name.endswith("_token_ids"))):
                yield holder, name, self._ids(value, name)
            elif is_list and name.endswith(("_token_ids", "_words_ids")):  # A collator looks for these in its text.
                yield holder, name, self._as_text(value)

    def _survives(self, old_id: int) -> bool:
        return self.new.token_to_id(self.base.id_to_token(old_id) or "") is not None

    def _id(self, old_id: int | None, name: str) -> int | None:
        if old_id is None or old_id < 0:
            return old_id
        token = self.base.id_to_token(old_id)
        if token is None:
            # It named no token, and must not start to. An id that indexes the table cannot lie beyond it.
            indexes = name.startswith(("pad", "bos", "eos"))
            return None if indexes else max(old_id, self.new.get_vocab_size())
        if not self._survives(old_id):
            raise VocabXError(
                f"{name}={old_id} names the token {token!r}, which the new vocabulary lacks. "
                "Build it with VocabXTokenizerTrainer(..., model_config=model.config), which keeps such tokens."
            )
        return self.new.token_to_id(token)

    def _ids(self, old_ids: Sequence[Any], name: str) -> list[Any]:
        new_ids = [self._ids(i, name) if isinstance(i, (list, tuple)) else self._id(i, name) for i in old_ids]
        return [i for i in new_ids if i is not None]

    def _as_text(self, old_ids: Sequence[Any]) -> list[Any]:
        """The new tokenizer's split of the same text. Part of a character is no text, and keeps its bytes."""
        if old_ids and isinstance(old_ids[0], (list, tuple)):
            return [self._as_text(inner) for inner in old_ids]
        text = self.base.decode(list(old_ids), skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return self.new.encode(text, add_special_tokens=False).ids
        new_ids = []
        for token in filter(None, map(self.base.id_to_token, old_ids)):
            kept = self.new.token_to_id(token)
            new_ids += [piece.id for piece in self.new.model.tokenize(token)] if kept is None else [kept]
        return new_ids

    def _rule(self, name: str, value: Any) -> list[Any]:
        """A ban or a bias goes to every way in which the new vocabulary writes its tokens."""
        if name == "force_words_ids":
            return self._as_text(value)
        if name == "sequence_bias":
            biases: dict[tuple[int, ...], float] = defaultdict(float)
            for old_ids, bias in value.items() if isinstance(value, dict) else value:
                for spelling in self._spellings(old_ids):
                    biases[spelling] += bias
            return [[list(spelling), bias] for spelling, bias in biases.items()]
        if name == "bad_words_ids":
            spellings = [spelling for old_ids in sequences_in(name, value) for spelling in self._spellings(old_ids)]
            return [list(spelling) for spelling in dict.fromkeys(spellings)]
        # A suppressed token that was pruned needs no suppressing, but a new token that holds it does.
        anywhere = name == "suppress_tokens"
        holders = [new_id for old_id in value for (new_id,) in self._covers([old_id], anywhere)]
        return list(dict.fromkeys(holders))

    def _spellings(self, old_ids: Sequence[int]) -> list[tuple[int, ...]]:
        spellings = self._covers(list(old_ids), anywhere=True)
        if not all(map(self._survives, old_ids)):
            spellings.insert(0, tuple(self._as_text(old_ids)))
        return [spelling for spelling in dict.fromkeys(spellings) if spelling]

    def _covers(self, old_ids: list[int], anywhere: bool) -> list[tuple[int, ...]]:
        """Each shortest run of new ids that holds these base tokens. With `anywhere`, they may start inside one."""
        if not old_ids:
            return [()]
        runs = []
        for new_id, is_first, held in self._occurrences.get(old_ids[0], ()):
            n_shared = min(len(held), len(old_ids))
            if (anywhere or is_first) and held[:n_shared] == old_ids[:n_shared]:
                runs += [(new_id, *rest) for rest in self._covers(old_ids[n_shared:], anywhere=False)]
        return runs

    @cached_property
    def _occurrences(self) -> dict[int, list[_Occurrence]]:
        """By the base token's id."""
        occurrences = defaultdict(list)
        for new_id, old_ids in enumerate(base_ids_of_all(self.base, self.new)):
            for place, old_id in enumerate(old_ids):
                occurrences[old_id].append(_Occurrence(new_id, place == 0, old_ids[place:]))
        return occurrences


def apply_edits(edits: list[Edit]) -> None:
    for holder, name, value in edits:
        setattr(holder, name, value)
