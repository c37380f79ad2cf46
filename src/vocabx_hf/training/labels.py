"""Tokenize examples, with labels on what the model must learn to write. TRL cannot mask an answer between two."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from vocabx_hf.corpus.examples import Chat, Example, PlainText
from vocabx_hf.corpus.examples.images import encode_with_images
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer, Processor
from vocabx_hf.progress import warn
from vocabx_hf.tokenizer.loading import tokenizer_of

_NO_LABEL = -100


def training_data(examples: Sequence[Example], processor: Processor, max_length: int | None) -> tuple[Dataset, Any]:
    """A data set for a trainer, and the collator that it needs, if any. Images are decoded a batch at a time."""
    if any(example.images for example in examples):
        numbers = Dataset.from_dict({"number": range(len(examples))})
        return numbers, partial(_collate_by_number, Labeller(processor), examples)
    return tokenize_examples(examples, tokenizer_of(processor), max_length or sys.maxsize), None


def _collate_by_number(labeller: Labeller, examples: Sequence[Example], rows: list[dict[str, int]]) -> dict[str, Any]:
    return labeller([examples[row["number"]] for row in rows])


def tokenize_examples(examples: Sequence[Example], tokenizer: FastTokenizer, max_length: int) -> Dataset:
    """Tokenized here, since Arrow would fill the keys that a tool call lacks with nulls.

    Plain text is cut into windows, so none is lost. Any other example ends with its last answer, and keeps its end.
    """
    renderer, windows = Renderer(tokenizer, today=True), []
    n_cut = n_unlabelled = 0
    for example in examples:
        _, ids, labels = labelled_ids(example, tokenizer, renderer)
        if isinstance(example, PlainText):
            spans = [slice(at, at + max_length) for at in range(0, max(len(ids) - 1, 1), max_length)]
        else:
            end = max((at for at, label in enumerate(labels, 1) if label != _NO_LABEL), default=0)
            spans = [slice(max(end - max_length, 0), end)] if end > 1 else []  # Nothing predicts the first token.
            n_cut += end > max_length
            n_unlabelled += not spans
        windows += [{"input_ids": ids[span], "labels": labels[span]} for span in spans]
    if not windows:
        raise VocabXError("No example has an answer to train on. Give each chat an assistant turn.")
    if n_unlabelled:
        warn(f"{n_unlabelled:,} of {len(examples):,} examples have no label, and are left out of training.")
    if n_cut:
        warn(f"{n_cut:,} of {len(examples):,} examples lose their start to --max-length {max_length}. Raise it.")
    return Dataset.from_list(windows)


class Labeller:
    """Makes a batch of examples for a model, with their images."""

    def __init__(self, processor: Processor, max_length: int | None = None) -> None:
        """Text is cut to its last `max_length` tokens. An example with images is not, since that might cut one."""
        self._processor, self._max_length = processor, max_length
        self._tokenizer = tokenizer_of(processor)
        self._renderer = Renderer(self._tokenizer, today=True)

    def __call__(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        texts, ids, labels = zip(
            *(labelled_ids(each, self._tokenizer, self._renderer) for each in examples), strict=True
        )
        if any(example.images for example in examples):
            return self._with_images(examples, texts, ids, labels)
        end = slice(-(self._max_length or 0), None)
        rows = {
            "input_ids": ([row[end] for row in ids], 0),
            "attention_mask": ([[1] * len(row[end]) for row in ids], 0),
            "labels": ([row[end] for row in labels], _NO_LABEL),
        }
        return {
            name: pad_sequence(list(map(torch.tensor, each)), True, filler) for name, (each, filler) in rows.items()
        }

    def _with_images(
        self, examples: Sequence[Example], texts: Sequence[str], ids: Sequence[list[int]], labels: Sequence[list[int]]
    ) -> dict[str, torch.Tensor]:
        """The processor writes each image's tokens into the prompts, so each answer is found again in its ids."""
        batch = encode_with_images(self._processor, texts, [example.images for example in examples], "right")
        batch["labels"] = torch.full_like(batch["input_ids"], _NO_LABEL)
        for row, expanded in enumerate(batch["input_ids"].tolist()):
            end = int(batch["attention_mask"][row].sum())
            for span in reversed(_answer_spans(examples[row], labels[row])):
                answer = ids[row][span]
                starts = range(end - len(answer), -1, -1)
                # An answer's first token may differ, where the processor has changed the text just before it.
                end = next((at for at in starts if expanded[at + 1 : at + len(answer)] == answer[1:]), 0)
                found = slice(end, end + len(answer))
                is_unlabelled = torch.tensor(labels[row][span]) == _NO_LABEL
                batch["labels"][row, found] = batch["input_ids"][row, found].masked_fill(is_unlabelled, _NO_LABEL)
        return batch


def _answer_spans(example: Example, labels: list[int]) -> list[slice]:
    """The runs of labels. A few labels inside an answer could be found anywhere, so those take the rest of it along."""
    runs = [list(run) for is_labelled, run in groupby(range(len(labels)), lambda at: labels[at] >= 0) if is_labelled]
    if example.learnt_spans:
        return [slice(run[0], None) for run in runs[:1]]
    return [slice(run[0], run[-1] + 1) for run in runs]


def labelled_ids(example: Example, tokenizer: FastTokenizer, renderer: Renderer) -> tuple[str, list[int], list[int]]:
    """(text, ids, labels). The answers are labelled, with the tokens that end them; or all of a plain text."""
    chat = isinstance(example, Chat)
    if isinstance(example, Chat) and example.has_answer:
        # Templates write a chat's last turn as it is generated: with its reasoning, and the token that stops it.
        example = example.first(example.answer_numbers[-1] + 1)
    document = renderer.render(example)
    text, answers = document.text, document.answers()
    if isinstance(example, Chat):
        ending = _missing_ending(example.messages, text, renderer) if document.parts[-1][0] == "assistant" else ""
    else:
        eos = tokenizer.eos_token or ""
        is_ended = text.rstrip().endswith(eos) or tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
        ending = "" if is_ended else eos
    if answers and ending:
        answers[-1] = answers[-1][0], len(text + ending)
    encoded = tokenizer(text + ending, add_special_tokens=not chat, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    if document.is_plain:
        return text + ending, ids, ids
    # A token that ends a turn may take the line break after it, and so reach past the answer.
    starts, labels = [start for start, _ in answers], []
    for i, (left, right) in zip(ids, offsets, strict=True):
        n_begun = bisect_left(starts, right)
        is_written = n_begun and min(left + 1, right) <= answers[n_begun - 1][1]
        labels.append(i if is_written else _NO_LABEL)
    if answers and not chat:  # The tokenizer's own EOS has no place in the text.
        labels[-1] = ids[-1]
    if example.is_unfinished and (written := [at for at, label in enumerate(labels) if label != _NO_LABEL]):
        labels[written[-1]] = _NO_LABEL
    if example.learnt_spans:
        spans = [(answers[-1][0] + start, answers[-1][0] + end) for start, end in example.learnt_spans]
        touches = (any(left < end and start < right for start, end in spans) for left, right in offsets)
        labels = [label if is_learnt else _NO_LABEL for label, is_learnt in zip(labels, touches, strict=True)]
    return text + ending, ids, labels


def _missing_ending(messages: Sequence[Any], text: str, renderer: Renderer) -> str:
    """Where the template leaves the last answer open, the model must still learn to stop."""
    if not renderer.leaves_last_turn_open or text.endswith(tuple(renderer.endings)):
        return ""
    return (messages[-1].get("tool_calls") and renderer.end_of_call) or renderer.end_of_turn
