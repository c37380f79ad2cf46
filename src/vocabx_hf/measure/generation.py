"""Have a model answer prompts, and score references."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from vocabx_hf.corpus.rendering.document import Document
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.progress import track

_BATCH, _FIRST_ROOM = 32, 32
# The model's own distribution, whatever its folder asks for.
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}


def generate_answers(
    model: Any, tokenizer: Any, examples: Sequence[Any], max_new_tokens: int | None = None
) -> list[Answer]:
    """Each example's last answer, beside the model's greedy one. By default it has room for twice the longest."""
    questions = list(filter(None, map(Renderer(tokenizer).last_question, examples)))
    expected = [len(tokenizer.tokenize(reference)) + 1 for _, reference, _ in questions]
    limit = max_new_tokens or 16 + 2 * max(expected, default=0)
    answers = complete(model, tokenizer, [(prompt, chat) for prompt, _, chat in questions], limit, expected)
    return [replace(answer, reference=question[1]) for question, answer in zip(questions, answers, strict=True)]


def complete(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[tuple[str, bool]],
    limit: int,
    expected: Sequence[int] | None = None,
    sample: bool = False,
) -> list[Answer]:
    """An answer, with no reference, to each (prompt, whether it is a chat). `expected` guesses their lengths.

    A batch lasts as long as its longest answer. So each first gets the room that it is expected to need, and those
    that go on are batched again, with twice as much each time.
    """
    asked = [tokenizer.encode(prompt, add_special_tokens=not chat, verbose=False) for prompt, chat in prompts]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if (longest := max(map(len, asked), default=0)) >= context:
        raise VocabXError(f"A prompt has {longest:,} tokens, and the model reads {context:,}. Leave out such examples.")
    stops, settings = stop_ids(model, tokenizer), _SAMPLING if sample else {}
    limits = [min(limit, context - len(ids)) for ids in asked]
    written: list[list[int]] = [[] for _ in asked]
    wanted, label = list(expected or [_FIRST_ROOM] * len(asked)), "Answering"
    while left := [i for i, ids in enumerate(written) if len(ids) < limits[i] and not (ids and ids[-1] in stops)]:
        room = {i: min(wanted[i], limits[i] - len(written[i])) for i in left}
        left.sort(key=lambda i: (room[i], len(asked[i])))
        batches = [left[first : first + _BATCH] for first in range(0, len(left), _BATCH)]
        for batch in track(batches, label, len(batches)):
            so_far = [asked[i] + written[i] for i in batch]
            n_tokens = min(room[batch[-1]], context - max(map(len, so_far)))
            for i, ids in zip(batch, generate(model, so_far, stops, n_tokens, **settings), strict=True):
                written[i] = (written[i] + ids)[: limits[i]]
        wanted, label = [max(len(ids), _FIRST_ROOM) for ids in written], "Finishing"
    return [
        Answer("", _text(tokenizer, prompt, ids[:-1] if ids[-1] in stops else ids), ids, ids[-1] in stops)
        for prompt, ids in zip(asked, written, strict=True)
    ]


def _text(tokenizer: Any, prompt: list[int], ids: list[int]) -> str:
    """Decoded after the prompt's last token, since SentencePiece drops the space that starts a text."""
    return tokenizer.decode(prompt[-1:] + ids).removeprefix(tokenizer.decode(prompt[-1:]))


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    eos = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None})


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], stops: list[int], limit: int, **settings: Any) -> list[list[int]]:
    """Each prompt's answer, up to and with the token that stopped it."""
    width = max(map(len, prompts))
    ids = [[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.eval().generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=limit,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=stops,
        pad_token_id=stops[0],
        **{"do_sample": False, **settings},
    )
    answers = output[:, width:].tolist()
    return [answer[: next((n for n, i in enumerate(answer, 1) if i in stops), limit)] for answer in answers]


@torch.no_grad()
def bits_per_byte(model: Any, tokenizer: Any, documents: Sequence[Document], max_characters: int = 4_000) -> float:
    """The bits that the model spends on each byte of the answers, or of plain text.

    Unlike loss per token, this compares across vocabularies. Plain text is scored in windows of characters, each
    after the end-of-text token, so every vocabulary sees the same bytes in the same context.
    """
    pairs = []
    for document in documents:
        text = document.text
        pairs += [(text[:start], text[start:end]) for start, end in document.answers()]
        if document.is_plain:
            pairs += [("", text[at : at + max_characters]) for at in range(0, len(text), max_characters)]
    nats = 0.0
    for prompt, scored in track(pairs, "Scoring", len(pairs)):
        prompt = prompt or tokenizer.bos_token or tokenizer.eos_token
        prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + scored))
        start = next((i for i, (a, b) in enumerate(zip(prompt_ids, ids, strict=False)) if a != b), len(prompt_ids))
        tensor = torch.tensor([ids], device=model.device)
        start = max(start, 1)
        logits = model.eval()(input_ids=tensor[:, :-1], logits_to_keep=len(ids) - start).logits[0]
        nats += torch.nn.functional.cross_entropy(logits.float(), tensor[0, start:], reduction="sum").item()
    return nats / math.log(2) / max(sum(len(scored.encode()) for _, scored in pairs), 1)
