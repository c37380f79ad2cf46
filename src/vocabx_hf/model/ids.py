"""Translate the token ids that configs, modules and collators hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from transformers import PretrainedConfig

from vocabx_hf.errors import VocabXError
from vocabx_hf.tokenizer.loading import holds_ids

Edit = tuple[Any, str, Any]
"""(object, attribute, new value)."""


@dataclass(frozen=True)
class Translator:
    base: Tokenizer
    new: Tokenizer

    def edits(self, holder: Any) -> Iterator[Edit]:
        """The changes that an object's attributes need. Nothing is changed yet, so an error leaves it whole."""
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, PretrainedConfig) and isinstance(holder, PretrainedConfig):
                yield from self.edits(value)
            elif value is None or isinstance(value, bool):
                continue
            elif (holds_ids(name) or name == "padding_idx") and isinstance(value, int):
                yield holder, name, self._id(value, name)
            elif holds_ids(name) and isinstance(value, (list, tuple)):
                # A pruned token needs no suppressing.
                ids = [self._id(i, name) for i in value if "suppress" not in name or self._survives(i)]
                yield holder, name, [i for i in ids if i is not None]
            elif name == "sequence_bias":
                pairs = value.items() if isinstance(value, dict) else value
                yield holder, name, [[self._sequences(ids), bias] for ids, bias in pairs]
            elif name.endswith(("_token_ids", "_words_ids")) and isinstance(value, (list, tuple)):
                yield holder, name, self._sequences(value)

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

    def _sequences(self, ids: Any) -> Any:
        if ids and not isinstance(ids[0], int):
            return [self._sequences(inner) for inner in ids]
        text = self.base.decode(list(ids), skip_special_tokens=False)
        return self.new.encode(text, add_special_tokens=False).ids


def apply_edits(edits: list[Edit]) -> None:
    for holder, name, value in edits:
        setattr(holder, name, value)
