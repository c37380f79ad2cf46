"""Tokenize examples for `vocabx adapt`, with labels on what the model must learn to write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from vocabx_hf.corpus.examples.messages import is_answer
from vocabx_hf.corpus.examples.shapes import Example, is_chat, messages_of, standardise
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.progress import warn

_NO_LABEL = -100


def tokenize_examples(examples: Sequence[Any], tokenizer: Any, max_length: int) -> Dataset:
    """Tokenized here, since Arrow would fill the keys that a tool call lacks with nulls.

    Plain text is cut into windows, so none is lost. Any other example ends with its last answer, and keeps its end.
    """
    renderer, windows = Renderer(tokenizer, today=True), []
    n_cut = n_unlabelled = 0
    for example in map(standardise, examples):
        ids, labels = labelled_ids(example, tokenizer, renderer)
        if "text" in example:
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


def labelled_ids(example: Any, tokenizer: Any, renderer: Renderer) -> tuple[list[int], list[int]]:
    """An example's ids, and their labels: the answers with the tokens that end them, or all of a plain text."""
    is_unfinished, example = standardise(example).is_unfinished, _to_last_answer(standardise(example))
    document, chat = renderer.render(example), is_chat(example)
    text, answers = document.text, document.answers()
    if chat:
        ending = _missing_ending(messages_of(example), text, renderer) if document.parts[-1][0] == "assistant" else ""
    else:
        eos = tokenizer.eos_token or ""
        is_ended = text.rstrip().endswith(eos) or tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
        ending = "" if is_ended else eos
    if answers and ending:
        answers[-1] = answers[-1][0], len(text + ending)
    encoded = tokenizer(text + ending, add_special_tokens=not chat, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    if document.is_plain:
        return ids, ids
    # A token that ends a turn may take the line break after it, and so reach past the answer.
    labels = [
        i if any(start < right and min(left + 1, right) <= end for start, end in answers) else _NO_LABEL
        for i, (left, right) in zip(ids, offsets, strict=True)
    ]
    if answers and not chat:  # The tokenizer's own EOS has no place in the text.
        labels[-1] = ids[-1]
    if is_unfinished and (written := [at for at, label in enumerate(labels) if label != _NO_LABEL]):
        labels[written[-1]] = _NO_LABEL
    return ids, labels


def _to_last_answer(example: Example) -> Example:
    """Templates write a chat's last turn as it is generated: with its reasoning, and the token that stops it."""
    if not is_chat(example):
        return example
    key = "messages" if "messages" in example else "completion"
    end = max((i for i, message in enumerate(example[key], 1) if is_answer(message)), default=None)
    return Example({**example, key: example[key][:end]})


def _missing_ending(messages: Sequence[Any], text: str, renderer: Renderer) -> str:
    """Where the template leaves the last answer open, the model must still learn to stop."""
    if not renderer.leaves_last_turn_open or text.endswith(tuple(renderer.endings)):
        return ""
    return (messages[-1].get("tool_calls") and renderer.end_of_call) or renderer.end_of_turn
