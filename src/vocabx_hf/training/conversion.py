"""Hand TRL the examples as their author meant them.

TRL reads a few columns in one form, and trains on whatever comes of any other: on ShareGPT's roles as they are, on an
unwanted answer, on a second BOS. A data set that is in TRL's form already is left as it is.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Features, Json, List, Value

from vocabx_hf.corpus.examples.messages import is_answer
from vocabx_hf.corpus.examples.shapes import (
    Example,
    first_answer,
    has_answer,
    has_empty_answer,
    is_chat,
    messages_of,
    standardise,
)
from vocabx_hf.corpus.examples.values import from_arrow, parsed
from vocabx_hf.corpus.reading.tally import Tally
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.progress import warn
from vocabx_hf.tokenizer.loading import load_tokenizer

_N_STREAMED = 1_000
_READ_BY_TRL = ("prompt", "completion", "messages", "conversations", "tools", "chat_template_kwargs")
# TRL looks at these to tell whether a data set holds chats.
_LOOKED_AT_BY_TRL = (*_READ_BY_TRL, "chosen", "rejected")
_COLUMN_ADVICE = "To train on others, rename them `prompt` and `completion`, or pass formatting_func=."
_PAIRS, _PLAIN_PAIRS, _CHATS, _TEXTS = "chats in `prompt` and `completion`", "plain prompts", "`messages`", "plain text"


def convert_examples(arguments: dict[str, Any]) -> None:
    """Put the data sets among an SFTTrainer's `arguments` in TRL's form, and say once what is left out of them."""
    args, renderer, said = arguments["args"], _renderer(arguments), set()

    def say(notice: str) -> None:
        if notice not in said and args.process_index == 0:
            said.add(notice)
            warn(notice)

    if formatting := arguments.get("formatting_func"):
        first = next((formatting(row) for row in arguments["train_dataset"]), None)
        if isinstance(first, str) and renderer.without_bos(first) != first:
            arguments["formatting_func"] = lambda row: renderer.without_bos(formatting(row))
        return
    converter = _Converter(renderer, args)
    arguments["train_dataset"] = converter.convert(arguments["train_dataset"], "training", say)
    if isinstance(evaluation := arguments.get("eval_dataset"), Mapping):
        arguments["eval_dataset"] = {
            name: converter.convert(each, f"evaluation ({name})", say) for name, each in evaluation.items()
        }
    elif evaluation is not None:
        arguments["eval_dataset"] = converter.convert(evaluation, "evaluation", say)


def warn_of_unlabelled(trainer: Any, arguments: Mapping[str, Any]) -> None:
    """TRL drops, without a word, the examples whose answers all lie past `max_length`."""
    args, given, kept = trainer.args, arguments["train_dataset"], trainer.train_dataset
    if isinstance(given, Sized) and not args.packing and len(kept) < len(given) and args.process_index == 0:
        warn(
            f"{len(given) - len(kept):,} of {len(given):,} examples have no label within max_length={args.max_length}, "
            "and are left out. Raise max_length."
        )


def _renderer(arguments: Mapping[str, Any]) -> Renderer:
    """With the template that the trainer is about to use."""
    processor, path = arguments["processing_class"], arguments["args"].chat_template_path
    tokenizer = copy.copy(getattr(processor, "tokenizer", processor))
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if path and Path(path).is_file():
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        tokenizer.chat_template = load_tokenizer(path).chat_template
    return Renderer(tokenizer)


@dataclass(frozen=True)
class _Plan:
    """How to write each example of one data set."""

    renderer: Renderer
    text_field: str
    schema: Any
    shape: str = ""
    extras: tuple[str, ...] = ()

    def read(self, row: Mapping[str, Any]) -> Example:
        row = from_arrow(dict(row), self.schema)
        if self.text_field in row and not {"prompt", "messages", "conversations"} & row.keys():
            example = standardise({"text": row[self.text_field]})
            example.unused = [name for name in row if name != self.text_field]
            return example
        return standardise(row)

    def columns(self, example: Example) -> dict[str, Any]:
        if "text" in example:
            return {self.text_field: self.renderer.without_bos(example["text"])}
        if not is_chat(example):
            return {**example, "prompt": self.renderer.without_bos(example["prompt"])}
        return {
            name: self.renderer.fitted(value) if name in _READ_BY_TRL[:3] else value for name, value in example.items()
        }

    def is_as_meant(self, row: Mapping[str, Any], example: Example) -> bool:
        """Whether TRL would make the same of the row as we do."""
        columns = self.columns(example)
        seen = {name: row[name] for name in (*_READ_BY_TRL, *columns) if name in row}
        if (tools := seen.pop("tools", None)) and is_chat(example) and (tools := parsed(tools, "tools")):
            seen["tools"] = tools
        if self.text_field in row and _shape_of(example) == _PLAIN_PAIRS:  # TRL would add the EOS to that column.
            return False
        if seen.get("chat_template_kwargs") == {}:
            del seen["chat_template_kwargs"]
        trained = columns.get("messages") or columns.get("completion") if is_chat(example) else ()
        return seen == columns and not any(map(_is_context, trained or ()))

    def is_kept(self, row: Mapping[str, Any]) -> bool:
        return has_answer(self.read(row))

    def passes(self, row: Mapping[str, Any]) -> bool:
        """For a stream whose start needed no change."""
        if has_answer(example := self.read(row)) and not self.is_as_meant(row, example):
            raise VocabXError(
                f"The stream's first {_N_STREAMED:,} examples were in TRL's form, and a later one is not. "
                "Give all of them one form, or load the data set without streaming."
            )
        return has_answer(example)

    def write(self, row: Mapping[str, Any]) -> dict[str, Any]:
        example = self.read(row)
        if (shape := _shape_of(example)) != self.shape and (shape, self.shape) != (_CHATS, _PAIRS):
            raise VocabXError(f"The data mixes {shape} with {self.shape}, and TRL reads one shape. Give it one.")
        columns = self.columns(_as_pair(example) if self.shape == _PAIRS else example)
        if "tools" in self.extras or "tools" in columns:
            columns["tools"] = json.dumps(columns.get("tools", []), ensure_ascii=False)
        return {"chat_template_kwargs": {}} | columns if "chat_template_kwargs" in self.extras else columns


@dataclass
class _Converter:
    renderer: Renderer
    args: Any

    def convert(self, data_set: Any, name: str, say: Callable[[str], None]) -> Any:
        first = next(iter(data_set), None) if hasattr(data_set, "map") else None
        if first is None or {"image", "images", "video", "videos"} & first.keys():  # TRL's collator reads those.
            return data_set
        features = data_set.features
        plan = _Plan(self.renderer, self.args.dataset_text_field, features and features.arrow_schema)
        tally, shapes, extras, n_empty, is_as_meant = Tally(), set(), set(), 0, True
        for row, example in self._read(data_set, plan, name):
            if tally.add(example):
                shapes.add(_shape_of(example))
                extras |= example.keys() & {"tools", "chat_template_kwargs"}
                n_empty += has_empty_answer(example)
                is_as_meant = is_as_meant and plan.is_as_meant(row, example)
        tally.check_has_answers(f"The {name} data", _COLUMN_ADVICE)
        for notice in (*tally.notices(_COLUMN_ADVICE, "Give both as lists of messages"), *self.renderer.notices()):
            say(notice)
        if n_empty:
            say(f"{n_empty:,} of {tally.n_examples:,} examples have an empty answer, which teaches saying nothing.")
        if shapes & {_CHATS, _PAIRS} and self.renderer.leaves_last_turn_open and not self.args.assistant_only_loss:
            say(
                "the chat template writes nothing after a chat's last answer, so the model does not learn to stop "
                "there. Set assistant_only_loss=True, with which TRL uses a template that does."
            )

        if is_as_meant and len(shapes) == 1 and not isinstance(data_set, Sized):
            return data_set.filter(plan.passes)
        if tally.n_unwanted or tally.n_unanswered or not isinstance(data_set, Sized):
            data_set = data_set.filter(plan.is_kept)
        if is_as_meant and len(shapes) == 1:
            return data_set
        shape = _PAIRS if _PAIRS in shapes else min(shapes)
        say(f"TRL would misread the examples as they are, so it is given them as {shape}.")
        plan = _Plan(plan.renderer, plan.text_field, plan.schema, shape, tuple(sorted(extras)))
        written = plan.write(next(iter(data_set)))
        removed = [
            column for column in first if column in (*_LOOKED_AT_BY_TRL, plan.text_field) and column not in written
        ]
        if not features:
            return data_set.map(plan.write, remove_columns=removed)
        # As JSON, since Arrow would give each message and call the keys of all the others.
        kinds: dict[type, Any] = {str: Value("string"), list: List(Json()), dict: Json()}
        kept = {column: kind for column, kind in features.items() if column not in removed}
        new = Features(kept | {column: kinds[type(value)] for column, value in written.items()})
        return data_set.map(plan.write, remove_columns=removed, features=new)

    def _read(self, data_set: Any, plan: _Plan, name: str) -> Iterator[tuple[Any, Example]]:
        n_read = None if isinstance(data_set, Sized) else _N_STREAMED
        for number, row in enumerate(islice(data_set, n_read), 1):
            try:
                example = plan.read(row)
                if is_chat(example) and has_answer(example):
                    self.renderer.check(example)
                    if any(map(_is_context, messages_of(example))):
                        self._check_can_mask(example)
            except VocabXError as error:
                raise VocabXError(f"Example {number} of the {name} data: {error}") from error
            yield row, example

    def _check_can_mask(self, example: Example) -> None:
        _as_pair(example)
        if self.args.completion_only_loss is False:
            raise VocabXError(
                "An answer has a weight of 0, and completion_only_loss=False would train on it. Remove that."
            )


def _shape_of(example: Example) -> str:
    """TRL has no weights, so a chat with an answer that is only context becomes a prompt and its completion."""
    if not is_chat(example):
        return _TEXTS if "text" in example else _PLAIN_PAIRS
    return _PAIRS if "prompt" in example or any(map(_is_context, example["messages"])) else _CHATS


def _is_context(message: Mapping[str, Any]) -> bool:
    return message.get("weight") == 0


def _as_pair(example: Example) -> Example:
    messages = messages_of(example)
    wanted = [i for i in range(first_answer(example), len(messages)) if is_answer(messages[i])]
    if "prompt" in example and not any(map(_is_context, example["completion"])):
        return example
    prompt, completion = messages[: wanted[0]], messages[wanted[0] : wanted[-1] + 1]
    if any(map(_is_context, completion)):
        raise VocabXError(
            "An answer with a weight of 0 lies between two others, and TRL would train on it. Split the chat into an "
            "example for each answer, with all before it as the `prompt`; or train with `vocabx adapt`."
        )
    rest = {name: value for name, value in example.items() if name != "messages"}
    return Example(rest, prompt=prompt, completion=completion)
