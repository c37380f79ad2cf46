"""The examples that an SFTTrainer is about to train on, as its own preparation will see them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.reading.sources import rows_of
from vocabx_hf.corpus.split import MAX_HELD_OUT
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import DataSet
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.stages.plan import MAX_ANSWERED

# A stream may have no end, so the vocabulary is learnt from its start.
MAX_STREAMED_EXAMPLES = 100_000
MAX_STREAMED_CHARACTERS = 100_000_000
MAX_SCORED_EXAMPLES = 100
# A model answers at least this many of its examples itself, since fewer show too few phrases.
_MIN_ANSWERED_EXAMPLES = 1_000


def check_untokenized(inputs: TrainerInputs) -> None:
    if (inputs.args.dataset_kwargs or {}).get("skip_prepare_dataset"):
        raise VocabXError(
            "With skip_prepare_dataset, TRL does not tokenize, so the model would train on old ids. Remove it from "
            "dataset_kwargs and pass the text."
        )
    for data_set in inputs.data_sets.values():
        row: Any = next(iter(data_set), {})
        columns = {"input_ids", "labels"} & row.keys() if isinstance(row, Mapping) else ()
        # A string or a number under such a name is a class, and holds no ids.
        if any(not isinstance(row[name], (str, int)) for name in columns):
            raise VocabXError(
                "The data is pre-tokenized: its input_ids or labels are the old vocabulary's. Pass the text, and "
                "let the trainer tokenize it."
            )


def is_plain_text(row: Mapping[str, Any], text_field: str) -> bool:
    return text_field in row and not {"prompt", "messages", "conversations"} & row.keys()


def training_examples(inputs: TrainerInputs) -> Iterator[Example]:
    return _examples(inputs.train_dataset, inputs)


def sampled_examples(inputs: TrainerInputs, n_examples: int) -> list[Example]:
    """Training examples from all over a data set, which may be sorted; or the first of a stream."""
    data_set = inputs.train_dataset
    if hasattr(data_set, "select") and len(data_set) > n_examples:
        data_set = data_set.select(random.Random(0).sample(range(len(data_set)), n_examples))
    return list(islice(_examples(data_set, inputs), n_examples))


def n_examples_to_answer(inputs: TrainerInputs) -> int:
    """No more than the first stage trains on, if `max_steps` ends that early."""
    args = inputs.args
    if args.max_steps <= 0 or args.packing:
        return MAX_ANSWERED
    n_trained_on = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return min(max(n_trained_on, _MIN_ANSWERED_EXAMPLES), MAX_ANSWERED)


def evaluation_examples(inputs: TrainerInputs) -> list[Example] | None:
    """The examples that the savings are measured on: the first of each evaluation set."""
    return _first_of_each_set(inputs, MAX_HELD_OUT) or None


def scored_examples(inputs: TrainerInputs) -> list[Example]:
    """The evaluation examples that the trained model is scored on: the first of each set."""
    return _first_of_each_set(inputs, MAX_SCORED_EXAMPLES)


def _first_of_each_set(inputs: TrainerInputs, n_in_all: int) -> list[Example]:
    sets = inputs.eval_sets.values()
    return [example for each in sets for example in islice(_examples(each, inputs), max(n_in_all // len(sets), 1))]


def _examples(data_set: DataSet, inputs: TrainerInputs) -> Iterator[Example]:
    formatting, text_field = inputs.formatting_func, inputs.args.dataset_text_field
    n_characters = 0
    for n_examples, row in enumerate(data_set if formatting else rows_of(data_set), 1):
        if formatting:
            example = parse_example(formatting(row))
        else:
            example = parse_example({"text": row[text_field]} if is_plain_text(row, text_field) else row)
        yield example
        if not isinstance(data_set, Sized):
            n_characters += sum(map(len, example.texts()))
            if n_examples >= MAX_STREAMED_EXAMPLES or n_characters >= MAX_STREAMED_CHARACTERS:
                return
