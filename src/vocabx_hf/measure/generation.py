"""Have a model answer prompts, and score references."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.examples.images import LazyImage, encode_with_images
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer, Model, Processor
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.model.hardware import attention_for_any_shape, backing_off
from vocabx_hf.model.head import contiguous_head_input, on_device
from vocabx_hf.model.remap import context_length
from vocabx_hf.progress import counter, track
from vocabx_hf.tokenizer.loading import tokenizer_of

# Beyond about this many rows, a step takes longer in proportion.
_BATCH_ROWS = 128
# An image's encoder takes memory that its few tokens do not show. This is a common batch in training, which takes more.
_BATCH_ROWS_WITH_IMAGES = 8
# This bounds a batch's cache, which takes 10 GB for a model of 8B parameters. A batch that does not fit is halved.
BATCH_TOKENS = 1 << 16
# Dropping rows copies the cache, so it waits until this share have finished.
_FINISHED_SHARE = 0.25
# A shorter start in common saves less than the extra step costs.
_MIN_PREFIX = 8
# The logits of this many positions are held in float32 at once.
_SCORED_AT_ONCE = 512
# Plain text is scored in windows of this length.
_WINDOW_CHARACTERS = 4_000
# The model's own distribution, whatever its folder asks for.
_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}
# These layers of a cache hold nothing for a row but its keys and values. A subclass may hold more.
_KEY_VALUE_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}


@dataclass(frozen=True)
class LengthLimit:
    """The longest answer, in one tokenizer's tokens, so that it is the same length of text for every model."""

    tokenizer: FastTokenizer
    n_tokens: int

    @classmethod
    def of(cls, tokenizer: FastTokenizer, turns: Sequence[Example], n_tokens: int | None = None) -> LengthLimit:
        """By default there is room for twice the longest reference."""
        references = (question.reference for question in map(Renderer(tokenizer).question, turns))
        return cls(tokenizer, n_tokens or 18 + 2 * max(map(len, map(tokenizer.tokenize, references)), default=0))

    @property
    def room(self) -> int:
        """For a model's own tokens. A pruned vocabulary may need a few more for the same text."""
        return self.n_tokens + self.n_tokens // 4

    def apply(self, answer: Answer) -> Answer:
        encoded = self.tokenizer(answer.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = [end for _, end in encoded["offset_mapping"]][: self.n_tokens]
        # The token that stops an answer counts too.
        return answer if len(ends) < self.n_tokens else replace(answer, text=answer.text[: ends[-1]], stopped=False)


def generate_answers(
    model: Model, processor: Processor, turns: Sequence[Example], limit: LengthLimit, description: str = "Answering"
) -> list[Answer]:
    """Each turn's own answer, beside the model's greedy one."""
    questions = list(map(Renderer(tokenizer_of(processor)).question, turns))
    with counter(description, len(questions)) as advance:
        answers = complete(model, processor, questions, limit.room, advance=advance)
    pairs = zip(questions, answers, strict=True)
    return [limit.apply(replace(answer, reference=question.reference)) for question, answer in pairs]


def complete(
    model: Model,
    processor: Processor,
    questions: Sequence[Question],
    limit: int,
    sample: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Answer]:
    """An answer to each question, with no reference. Prompts of like length are batched together.

    `advance` is told how many more answers have finished.
    """
    tokenizer = tokenizer_of(processor)
    stops = stop_ids(model, tokenizer)
    settings = _SAMPLING if sample else {}
    asked = [tokenizer.encode(each.prompt, add_special_tokens=not each.is_chat, verbose=False) for each in questions]
    lengths = [
        _image_inputs(processor, [question])["input_ids"].shape[1] if question.images else len(ids)
        for question, ids in zip(questions, asked, strict=True)
    ]
    context = context_length(model) or sys.maxsize
    longest = max(map(len, asked), default=0)
    if longest >= context:
        raise VocabXError(f"A prompt has {longest:,} tokens, and the model reads {context:,}. Leave out such examples.")

    def answer(batch: Sequence[int]) -> list[list[int]]:
        if not questions[batch[0]].images:
            n_tokens = min(limit, context - lengths[batch[-1]])
            return generate(model, [asked[i] for i in batch], stops, n_tokens, advance, **settings)
        inputs = _image_inputs(processor, [questions[i] for i in batch])
        answers = generate_from_inputs(model, inputs, stops, limit, **settings)
        advance(len(batch))
        return answers

    written: dict[int, list[int]] = {}
    for has_images, max_rows in ((True, _BATCH_ROWS_WITH_IMAGES), (False, _BATCH_ROWS)):
        alike = {i: lengths[i] + limit for i, question in enumerate(questions) if bool(question.images) == has_images}
        for batch in _batches(alike, max_rows):
            written.update(zip(batch, backing_off(answer, batch), strict=True))
    return [
        Answer("", _text(tokenizer, prompt, ids[:-1] if ids[-1] in stops else ids), ids, ids[-1] in stops)
        for prompt, (_, ids) in zip(asked, sorted(written.items()), strict=True)
    ]


def _batches(n_tokens: Mapping[int, int], max_rows: int) -> Iterator[list[int]]:
    """The keys, in batches of like length. The longest go first, so that a lack of memory shows at once."""
    left = sorted(n_tokens, key=n_tokens.__getitem__)
    while left:
        size = min(max(BATCH_TOKENS // n_tokens[left[-1]], 1), max_rows)
        yield left[-size:]
        del left[-size:]


def _image_inputs(processor: Processor, questions: Sequence[Question]) -> dict[str, Any]:
    return encode_with_images(processor, [each.prompt for each in questions], [each.images for each in questions])


def _text(tokenizer: FastTokenizer, prompt: list[int], ids: list[int]) -> str:
    """Decoded after the prompt's last token, since SentencePiece drops the space that starts a text."""
    return tokenizer.decode(prompt[-1:] + ids).removeprefix(tokenizer.decode(prompt[-1:]))


def stop_ids(model: Model, tokenizer: FastTokenizer) -> list[int]:
    eos = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None})


def generate(
    model: Model,
    prompts: Sequence[list[int]],
    stops: list[int],
    limit: int,
    advance: Callable[[int], None] = lambda _: None,
    **settings: Any,
) -> list[list[int]]:
    """Each prompt's answer, up to and with the token that stopped it. Finished rows are dropped as it goes."""
    written: list[list[int]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    inputs: dict[str, Any] = left_padded(prompts, stops[0])
    inputs |= _prefix_cache(model, inputs, len(commonprefix(prompts)), stops)
    pause = StoppingCriteriaList([_Pause(stops)])
    while live:
        width = inputs["input_ids"].shape[1]
        room = limit - len(written[live[0]])
        output = _generate(model, inputs, stops, room, stopping_criteria=pause, **settings)
        ids = output.sequences.cpu()
        for i, row in zip(live, ids[:, width:].tolist(), strict=True):
            written[i] += _up_to_stop(row, stops)

        going = [row for row, i in enumerate(live) if written[i][-1] not in stops and len(written[i]) < limit]
        advance(len(live) - len(going))
        live = [live[row] for row in going]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - width), value=1)
        inputs = {"input_ids": ids[going], "attention_mask": mask[going], **_cache_of(model, output, going)}
    return written


def _prefix_cache(model: Model, inputs: Mapping[str, torch.Tensor], n_shared: int, stops: list[int]) -> dict[str, Any]:
    """The cache of the first columns, if the prompts start with `n_shared` tokens in common, as a system prompt's.

    In those columns the rows differ only by their padding, so one row with each amount of it is read.
    """
    lengths = inputs["attention_mask"].sum(dim=1).tolist()
    width = min(n_shared, max(lengths) - 1)  # Generation must have a token left to read.
    row_of_length = {length: row for row, length in enumerate(lengths)}
    has_empty_row = max(lengths) - min(lengths) >= width  # Not every kernel takes a row that is all padding.
    if width < _MIN_PREFIX or has_empty_row or len(row_of_length) == len(lengths):
        return {}
    distinct = {name: tensor[list(row_of_length.values()), :width] for name, tensor in inputs.items()}
    places = {length: place for place, length in enumerate(row_of_length)}
    return _cache_of(model, _generate(model, distinct, stops, 1), [places[length] for length in lengths])


class _Pause(StoppingCriteria):
    """Stops a batch once enough of its rows have finished. They are then padded with a stop token."""

    def __init__(self, stops: list[int]) -> None:
        self._stops = torch.tensor(stops)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        finished = torch.isin(input_ids[:, -1], self._stops.to(input_ids.device))
        return (finished.float().mean() >= _FINISHED_SHARE).expand(len(input_ids))


def _cache_of(model: Model, output: Any, rows: list[int]) -> dict[str, Any]:
    """Nothing for any but a plain cache of keys and values. The rows are then read again."""
    # Its name differs between releases.
    for name, cache in output.items():
        if rows and type(cache) is DynamicCache and _KEY_VALUE_LAYERS.issuperset(map(type, cache.layers)):
            cache.batch_select_indices(torch.tensor(rows))
            _select_rope_deltas(model, rows)
            return {name: cache}
    return {}


def _select_rope_deltas(model: Model, rows: list[int]) -> None:
    """Qwen's models that read images keep an offset for each row's positions in the model, and not in the cache."""
    for module in model.modules():
        if (deltas := vars(module).get("rope_deltas")) is not None:
            module.rope_deltas = deltas[rows]


def _up_to_stop(ids: list[int], stops: list[int]) -> list[int]:
    return ids[: next((n for n, i in enumerate(ids, 1) if i in stops), None)]


def left_padded(prompts: Sequence[list[int]], pad_id: int) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = [[pad_id] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def generate_from_inputs(
    model: Model, inputs: Mapping[str, Any], stops: list[int], limit: int, **settings: Any
) -> list[list[int]]:
    """`generate` for one static batch, which may hold images."""
    ids = _generate(model, inputs, stops, limit, **settings).sequences
    return [_up_to_stop(row, stops) for row in ids[:, inputs["input_ids"].shape[1] :].tolist()]


@torch.no_grad()
def _generate(model: Model, inputs: Mapping[str, Any], stops: list[int], limit: int, **settings: Any) -> Any:
    with attention_for_any_shape(), _half_precision_cache(model), contiguous_head_input(model):
        return model.eval().generate(
            **on_device(inputs, model),
            max_new_tokens=limit,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=stops,
            pad_token_id=stops[0],
            return_dict_in_generate=True,
            **{"do_sample": False, **settings},
        )


def _half_precision_cache(model: Model) -> AbstractContextManager[Any]:
    """Under autocast, float32 embeddings keep the activations and the cache in float32, and each step casts the cache.

    With the embeddings in bfloat16, all of those are as a server has them. In float16 they could overflow.
    """
    device = model.device.type
    if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16):
        return nullcontext()
    return model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.bfloat16())


@torch.no_grad()
def bits_per_byte(model: Model, processor: Processor, examples: Sequence[Example]) -> float:
    """The bits that the model spends on each byte of each example's last answer, or of plain text.

    Unlike loss per token, this compares across vocabularies. Plain text is scored in windows of characters, each
    after the end-of-text token, so every vocabulary sees the same bytes in the same context.
    """
    tokenizer = tokenizer_of(processor)
    parts: list[tuple[str, str, Sequence[LazyImage]]] = []
    for example, document in zip(examples, map(Renderer(tokenizer).render, examples), strict=True):
        text = document.text
        parts += [(text[:start], text[start:end], example.images) for start, end in document.answers()[-1:]]
        if document.is_plain:
            parts += [("", text[at : at + _WINDOW_CHARACTERS], ()) for at in range(0, len(text), _WINDOW_CHARACTERS)]

    nats = 0.0
    for prompt, scored, pictures in track(parts, "Scoring", len(parts)):
        prompt = prompt or tokenizer.bos_token or tokenizer.eos_token
        prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + scored))
        n_scored = len(ids) - max(len(commonprefix([prompt_ids, ids])), 1)
        inputs = {"input_ids": torch.tensor([ids])}
        if pictures:
            inputs = encode_with_images(processor, [prompt + scored], [pictures])
        with attention_for_any_shape():
            logits = model.eval()(**on_device(inputs, model), logits_to_keep=n_scored + 1).logits[0, -n_scored - 1 : -1]
        labels = torch.tensor(ids[len(ids) - n_scored :], dtype=torch.long, device=logits.device)
        for chunk, wanted in zip(logits.split(_SCORED_AT_ONCE), labels.split(_SCORED_AT_ONCE), strict=True):
            nats += torch.nn.functional.cross_entropy(chunk.float(), wanted, reduction="sum").item()
    return nats / math.log(2) / max(sum(len(scored.encode()) for _, scored, _ in parts), 1)
