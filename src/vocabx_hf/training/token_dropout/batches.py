"""Resplit the examples of a collated batch, whether it is padded or packed into one row."""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vocabx_hf.hints import FastTokenizer
from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.token_dropout.backoff import Backoff
from vocabx_hf.training.token_dropout.loops import LOOPED_EXAMPLES, with_loop
from vocabx_hf.training.token_dropout.sequences import Resplit, Resplitter

# The batches whose prompts are stripped. It is all of a batch or none, since one long row pads the others.
STRIPPED_BATCHES = 0.15
# For the same reason the loops of padded batches are gathered in this share of them. Spread evenly they would widen
# most batches, and add up to a fifth to the work.
_LOOPED_BATCHES = 0.15
# Packed rows are full already. This much more leaves room for a few examples, and little risk to the memory.
_MAX_PACKED_GROWTH = 1.125
# Newer releases of TRL add empty sequences up to this multiple, so that a compiled model meets few shapes.
_EDGES_MULTIPLE = 16
_OF_IMAGES = ("pixel", "image", "aspect_ratio", "spatial_shapes", "num_tiles")
_OF_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "packed_seq_lengths")


class BatchResplitter:
    def __init__(
        self,
        tokenizer: FastTokenizer,
        args: Any,
        context: int | None,
        disabled_steps: Collection[str] = (),
        collator: Any = None,
        fuses_prose: bool = False,
    ) -> None:
        """`context` is the most tokens that the model reads. With `fuses_prose`, many of the macros begin alike."""
        self._pieces, self._args, self._disabled = Pieces(tokenizer), args, disabled_steps
        self._resplitter = Resplitter(self._pieces)
        self._backoff = Backoff(self._pieces) if fuses_prose and "backoff" not in disabled_steps else None
        self._pad_id = next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
        # Axolotl's arguments have the older name.
        self._max_length = (
            getattr(args, "max_length", None) or getattr(args, "max_seq_length", None) or context or 1 << 30
        )
        self._multiple = getattr(collator, "pad_to_multiple_of", None) or getattr(args, "pad_to_multiple_of", None) or 1
        self._n_stripped = self._n_too_long = 0
        self._n_batches = self._n_understood = 0

    @property
    def has_only_misunderstood(self) -> bool:
        """Whether there were batches, and none was of a kind that can be resplit."""
        return self._n_batches > 0 == self._n_understood

    @property
    def has_taught_stripping(self) -> bool:
        """Whether the model has read prompts without their macros. It has not if most were then too long."""
        return self._n_stripped > self._n_too_long

    def __call__(self, batch: Any, step: int) -> Any:
        """The choices follow from the seed, the step and the batch, so that a resumed run makes the same."""
        self._n_batches += 1
        if not _is_understood(batch):
            return batch
        self._n_understood += 1
        ids, labels = batch["input_ids"].tolist(), batch["labels"].tolist()
        rng = random.Random(hash((self._args.seed, step, *ids[0])))
        strips = rng.random() < STRIPPED_BATCHES and "token_dropout" not in self._disabled
        looped = self._looped_share(batch, rng)

        rows = []
        for row, spans in enumerate(example_spans(batch)):
            width = sum(end - start for start, end in spans)
            room = (max(self._max_length, width * _MAX_PACKED_GROWTH) if len(spans) > 1 else self._max_length) - width
            examples = []
            for start, end in spans:
                own = Resplit(ids[row][start:end], labels[row][start:end], list(range(end - start)))
                new = self._varied(own, strips, looped, rng) if _is_plain(own) else own
                fits = len(new.ids) - len(own.ids) <= room and len(new.ids) <= self._max_length
                if strips and _is_plain(own):
                    self._n_stripped += fits
                    self._n_too_long += not fits
                if not fits:
                    new = own
                room -= len(new.ids) - len(own.ids)
                examples.append(new._replace(sources=[start + at for at in new.sources]))
            rows.append(examples)
        return self._collated(batch, rows)

    def _looped_share(self, batch: Mapping[str, Any], rng: random.Random) -> float:
        """The share of this batch's examples that get a loop. Only a batch without padding has `position_ids`."""
        if "loops" in self._disabled:
            return 0
        if "position_ids" in batch:
            return LOOPED_EXAMPLES
        return LOOPED_EXAMPLES / _LOOPED_BATCHES if rng.random() < _LOOPED_BATCHES else 0

    def _varied(self, example: Resplit, strips: bool, looped: float, rng: random.Random) -> Resplit:
        if self._backoff:
            example = self._backoff(example, rng)
        start = self._resplitter.last_answer_start(example.ids, example.labels, rng)
        if "token_dropout" not in self._disabled:
            example = self._resplitter.resplit(example, start, strips, rng)
        if rng.random() < looped:
            return with_loop(example, start, self._pieces, rng)
        return example

    def _collated(self, batch: Mapping[str, Any], rows: list[list[Resplit]]) -> dict[str, Any]:
        shape, device = batch["input_ids"].shape, batch["input_ids"].device

        def padded(lists: list[list[int]], filler: int) -> torch.Tensor:
            tensor = pad_sequence([torch.tensor(each) for each in lists], True, filler).to(device)
            return torch.nn.functional.pad(tensor, (0, -tensor.shape[1] % self._multiple), value=filler)

        sources = padded([[at for each in row for at in each.sources] for row in rows], -1)
        new = dict(batch)
        for name, value in batch.items():
            if isinstance(value, torch.Tensor) and value.shape == shape:
                new[name] = value.gather(1, sources.clamp(min=0)) * (sources >= 0)
        new["input_ids"] = padded([[i for each in row for i in each.ids] for row in rows], self._pad_id)
        new["labels"] = padded([[i for each in row for i in each.labels] for row in rows], -100)
        if "position_ids" in batch:
            # The padding is an example of its own, as TRL has it.
            lengths = [[len(each.ids) for each in row] for row in rows]
            lengths = [[n for n in (*row, sources.shape[1] - sum(row)) if n] for row in lengths]
            new["position_ids"] = padded([[at for n in row for at in range(n)] for row in lengths], 0)
            flat = [n for row in lengths for n in row]
            edges = torch.tensor(list(accumulate(flat, initial=0)), dtype=torch.int32, device=device)
            n_empty = -len(edges) % _EDGES_MULTIPLE if _has_padded_edges(batch) else 0
            all_edges = torch.cat([edges, edges[-1:].repeat(n_empty)])
            derived = dict(zip(_OF_PACKING, (all_edges, all_edges, max(flat), max(flat), edges.diff()), strict=True))
            derived["seq_idx"] = ((new["position_ids"] == 0).cumsum(dim=1) - 1).int()
            new |= {name: value for name, value in derived.items() if name in batch}
        return new


def _is_understood(batch: Any) -> bool:
    """A script's own collator may add what a change in length would put out of step."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()) or "shift_labels" in batch:
        return False
    shape = batch["input_ids"].shape
    return len(shape) == 2 and all(
        name in _OF_PACKING or name.startswith(_OF_IMAGES) or getattr(value, "shape", None) == shape
        for name, value in batch.items()
    )


def _has_padded_edges(batch: Mapping[str, Any]) -> bool:
    return "cu_seq_lens_q" in batch and len(batch["cu_seq_lens_q"]) % _EDGES_MULTIPLE == 0


def _is_plain(example: Resplit) -> bool:
    """Whether each label is the token itself."""
    return all(label in (i, -100) for i, label in zip(example.ids, example.labels, strict=True))


def example_spans(batch: Mapping[str, Any]) -> list[list[tuple[int, int]]]:
    """The start and the end of each example of each row."""
    spans = []
    for row, ids in enumerate(batch["input_ids"]):
        real = batch["attention_mask"][row].nonzero()[:, 0].tolist() if "attention_mask" in batch else range(len(ids))
        restarts = (batch["position_ids"][row] == 0).nonzero()[:, 0].tolist() if "position_ids" in batch else []
        edges = {real[0], real[-1] + 1, *(at for at in restarts if real[0] < at <= real[-1])}
        spans.append(list(pairwise(sorted(edges))))
    return spans
