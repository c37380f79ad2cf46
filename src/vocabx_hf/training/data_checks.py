"""Check that TRL will read the examples as their author meant them. The data is never changed.

TRL reads a few columns in one form, and trains on whatever comes of any other: on ShareGPT's roles as they are, on an
answer that is marked as unwanted, on the nulls that Arrow puts into a tool call.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples import Chat, Example, Pair
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.examples.values import as_flag, from_arrow, parsed
from vocabx_hf.corpus.reading.sources import Tally, with_encoded_images
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, DataSet
from vocabx_hf.report import visible
from vocabx_hf.tokenizer.loading import load_tokenizer, tokenizer_of
from vocabx_hf.training.examples import is_plain_text
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.processes import say

# A stream may have no end, so only its start is checked.
_N_STREAMED = 1_000
_UNWANTED = "`kto_tag` marks its answer as unwanted, and TRL would train on it. Filter such rows out."
_COLUMN_ADVICE = "To train on others, rename them `prompt` and `completion`, or pass formatting_func=."
_FORM_ADVICE = (
    "Give the trainer `messages`, or `prompt` and `completion`, with a `role` and a `content` in each message; or "
    "train with `vocabx adapt`, which reads the data as it is."
)


def check_examples(inputs: TrainerInputs) -> None:
    """Raise where TRL would misread a data set among an SFTTrainer's `inputs`, and say once what looks odd."""
    checker = _Checker(_renderer(inputs), inputs.args)
    if formatting := inputs.formatting_func:
        first_text = next(map(formatting, inputs.train_dataset), None)
        notices = list(checker.bos_notices(first_text))
        _check_none_is_unwanted(inputs.train_dataset)
    else:
        notices = [notice for name, data_set in inputs.data_sets.items() for notice in checker.check(data_set, name)]
    for notice in dict.fromkeys(notices):
        say(notice)


def _check_none_is_unwanted(data_set: DataSet) -> None:
    """For rows that only a `formatting_func` can read. A `label` there is most often the class that it writes out."""
    for number, row in enumerate(_checked_rows(data_set), 1):
        if as_flag(row.get("kto_tag")) is False:
            raise VocabXError(f"Example {number} of the training data: {_UNWANTED}")


def _checked_rows(data_set: DataSet) -> Iterator[Any]:
    return islice(with_encoded_images(data_set), None if isinstance(data_set, Sized) else _N_STREAMED)


def warn_of_unlabelled(trainer: AnyTrainer, inputs: TrainerInputs) -> None:
    """TRL drops, without a word, the examples whose answers all lie past `max_length`."""
    args, given, kept = trainer.args, inputs.train_dataset, trainer.train_dataset
    if isinstance(given, Sized) and not args.packing and len(kept) < len(given):
        say(
            f"{len(given) - len(kept):,} of {len(given):,} examples have no label within max_length={args.max_length}, "
            "and TRL leaves them out. Raise max_length."
        )


def _renderer(inputs: TrainerInputs) -> Renderer:
    """With the template that the trainer is about to use."""
    processor, path = inputs.processing_class, inputs.args.chat_template_path
    tokenizer = copy.copy(tokenizer_of(processor))
    if path and Path(path).is_file():
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        tokenizer.chat_template = load_tokenizer(path).chat_template
    return Renderer(tokenizer)


@dataclass(frozen=True)
class _Checker:
    renderer: Renderer
    args: Any

    def check(self, data_set: DataSet, name: str) -> Iterator[str]:
        """Yields the notices."""
        features = getattr(data_set, "features", None)
        tally, n_empty, has_chats = Tally(), 0, False
        for number, row in enumerate(_checked_rows(data_set), 1):
            try:
                example = self._parsed(from_arrow(dict(row), features and features.arrow_schema))
                self._check_row(row, example)
            except VocabXError as error:
                raise VocabXError(f"Example {number} of the {name} data: {error}") from error
            tally.add(example)
            n_empty += example.has_empty_answer
            has_chats |= isinstance(example, Chat)
            if number == 1 and not isinstance(example, Chat):
                yield from self.bos_notices(example.texts()[0])
        tally.check_has_answers(f"The {name} data", _COLUMN_ADVICE)

        if tally.n_unanswered:
            yield f"{tally.n_unanswered:,} of {tally.n_examples:,} chats have no answer to learn. Take them out."
        if n_empty:
            yield f"{n_empty:,} of {tally.n_examples:,} examples have an empty answer, which teaches saying nothing."
        yield from tally.notices(_COLUMN_ADVICE, "Give both as lists of messages")
        yield from self.renderer.notices()
        if has_chats and self.renderer.leaves_last_turn_open and not self.args.assistant_only_loss:
            yield (
                "the chat template writes nothing after a chat's last answer, so the model does not learn to stop "
                "there. Set assistant_only_loss=True, with which TRL uses a template that does."
            )

    def bos_notices(self, text: Any) -> Iterator[str]:
        if isinstance(text, str) and self.renderer.without_bos(text) != text:
            yield "the texts start with the BOS token, and the tokenizer adds a second one. Take it off the texts."

    def _parsed(self, row: dict[str, Any]) -> Example:
        text_field = self.args.dataset_text_field
        if is_plain_text(row, text_field):
            return parse_example({"text": row[text_field]})
        return parse_example(row)

    def _check_row(self, row: Mapping[str, Any], example: Example) -> None:
        if example.is_unwanted:
            raise VocabXError(_UNWANTED)
        if example.is_preferred:
            raise VocabXError("It is a preference pair, which SFTTrainer does not read. Name `chosen` `completion`.")
        if isinstance(example, Pair):
            self._check_pair(row, example)
        elif isinstance(example, Chat) and example.has_answer:
            self.renderer.check(example)
            self._check_weights(example)
            if not example.images:  # Those are rendered by TRL's collator, which places the images as we do.
                self._check_chat(row, example)

    def _check_pair(self, row: Mapping[str, Any], example: Pair) -> None:
        if (row.get("prompt"), row.get("completion")) != (example.prompt, example.completion):
            raise VocabXError("TRL joins `prompt` and `completion` as text, and one is no string. Give both as text.")
        if self.args.dataset_text_field in row:
            raise VocabXError(
                f"TRL would add the EOS token to the column `{self.args.dataset_text_field}`, and not to "
                "`completion`, so the model would not learn to stop. Remove that column."
            )

    def _check_weights(self, example: Chat) -> None:
        first_trained = 0 if self.args.completion_only_loss is False else example.n_prompt or 0
        if any(message.get("weight") == 0 for message in example.messages[first_trained:]):
            raise VocabXError(
                "An answer has a weight of 0, and TRL would train on it. Give an example for each answer to learn, "
                "with all before it as the `prompt`, and leave completion_only_loss on; or train with `vocabx adapt`."
            )

    def _check_chat(self, row: Mapping[str, Any], example: Chat) -> None:
        messages = _messages_for_trl(row)
        if messages is None:
            raise VocabXError(f"TRL does not read these columns as a chat. {_FORM_ADVICE}")
        keywords = dict(row.get("chat_template_kwargs") or {})
        if tools := parsed(row.get("tools"), "tools"):
            keywords["tools"] = tools
        if messages == self.renderer.fitted(example.messages) and keywords == example.keywords:
            return

        meant = self.renderer.apply(example.messages, **example.keywords)
        try:
            written = self.renderer.apply_unchanged(messages, **keywords)
        except VocabXError as error:
            raise VocabXError(f"{error} {_FORM_ADVICE}") from error
        if written != meant:
            start = max(len(commonprefix([written, meant])) - 15, 0)
            theirs, ours = (visible(text[start : start + 50]) for text in (written, meant))
            has_nulls = written.count("null") > meant.count("null")
            advice = 'Arrow has added the nulls: make the data set with on_mixed_types="use_json".'
            raise VocabXError(
                f"TRL would train on {theirs} where {ours} is meant. {advice if has_nulls else _FORM_ADVICE}"
            )


def _messages_for_trl(row: Mapping[str, Any]) -> list[Any] | None:
    """As TRL finds them: it renames ShareGPT's keys, and leaves its roles."""
    names = ("prompt", "completion") if "prompt" in row else ("messages" if "messages" in row else "conversations",)
    if not all(isinstance(row.get(name), list) for name in names):
        return None
    messages = [message for name in names for message in row[name]]
    if not all(isinstance(message, Mapping) for message in messages):
        return None
    renamed = {"from": "role", "value": "content"}
    return [{renamed.get(key, key): value for key, value in message.items()} for message in messages]
