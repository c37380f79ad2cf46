"""Line a student's tokens up with its teacher's, which are the base's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from tokenizers import Tokenizer

from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE, base_ids_of, bytes_of_token
from vocabx_hf.tokenizer.loading import untruncated


@dataclass(frozen=True)
class Aligned:
    ids: list[int]
    """The text as the teacher reads it."""
    positions: list[int]
    """Those of its tokens that the student is trained on."""
    matches: list[tuple[int, int]]
    """(a student's position, an index into `positions`), where the two tokens start alike."""


class Aligner:
    """A student's token belongs to the *group* of its first base token. The teacher predicts groups."""

    def __init__(self, student: Tokenizer, teacher: Tokenizer) -> None:
        self._student, self._teacher = student, untruncated(teacher)
        byte_level = not getattr(teacher.model, "byte_fallback", False)
        ours, theirs = student.get_vocab(), teacher.get_vocab()
        # A byte that the base lacks has no pieces.
        self._pieces = {
            i: [theirs[token]] if token in theirs else base_ids_of(teacher, token, byte_level) or [0]
            for token, i in ours.items()
        }
        self._widths = [
            {i: _width(token, byte_level) for token, i in vocabulary.items()} for vocabulary in (ours, theirs)
        ]
        self._groups = list(range(max(theirs.values()) + 1))
        firsts = {pieces[0] for pieces in self._pieces.values()}
        for token, i in theirs.items():
            if i not in firsts and (spelt := student.model.tokenize(token)):  # It was pruned.
                self._groups[i] = self._pieces[spelt[0].id][0]

        self.new_ids = torch.tensor(sorted(i for token, i in ours.items() if token not in theirs), dtype=torch.long)
        starts = torch.tensor([self._pieces[i][0] for i in self.new_ids.tolist()], dtype=torch.long)
        distinct, self.new_slots = starts.unique(return_inverse=True)
        kept, slots = torch.full((2, len(self._groups)), -1)
        shared = sorted(ours.keys() & theirs.keys())
        kept[[theirs[token] for token in shared]] = torch.tensor([ours[token] for token in shared])
        slots[distinct] = torch.arange(len(distinct))
        self.n_slots, self.kept_id, self.slot = len(distinct), kept[self._groups], slots[self._groups]
        """By teacher's id: the student's own id for that group, and the slot that its new tokens share; or -1."""

    def align(self, ids: Sequence[int], labels: Sequence[int]) -> Aligned:
        """The text is encoded afresh, since the teacher never saw it cut at forced boundaries."""
        text = self._student.decode(list(ids), skip_special_tokens=False)
        theirs = self._teacher.encode(text, add_special_tokens=False).ids
        ours_at, theirs_at = self._starts(ids, 0), self._starts(theirs, 1)
        if ours_at[-1] != theirs_at[-1]:  # A cut left half a character, or the tokenizer adds a space.
            theirs = [piece for i in ids for piece in self._pieces[i]]
            ours_at = list(accumulate((len(self._pieces[i]) for i in ids), initial=0))
            theirs_at = list(range(len(theirs) + 1))
        trained = {at for i, label in enumerate(labels) if label >= 0 for at in range(*ours_at[i : i + 2])}
        positions = [i for i, at in enumerate(theirs_at[:-1]) if i and at in trained]
        index = {(theirs_at[i], self._groups[theirs[i]]): n for n, i in enumerate(positions)}
        # Where a macro is read in pieces, the label is not the token that is read.
        found = (
            index.get((at, self._pieces[i][0])) if i >= 0 else None for at, i in zip(ours_at, labels, strict=False)
        )
        return Aligned(theirs, positions, [(at, n) for at, n in enumerate(found) if n is not None])

    def _starts(self, ids: Sequence[int], side: int) -> list[int]:
        return list(accumulate(map(self._widths[side].__getitem__, ids), initial=0))


def _width(token: str, byte_level: bool) -> int:
    return 1 if not byte_level and FALLBACK_BYTE.fullmatch(token) else len(bytes_of_token(token, byte_level))
