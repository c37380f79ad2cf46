"""Have a model answer held-out rows, greedily."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.shapes import is_chat
from vocabx_hf.progress import track

_BATCH = 32


@dataclass(frozen=True)
class Answer:
    prompt: str
    reference: str
    text: str
    ids: list[int]
    """As generated, with the token that stopped it."""
    stopped: bool


def answer_rows(model: Any, tokenizer: Any, rows: Sequence[Any]) -> list[Answer]:
    """Each row's last answer, beside the model's."""
    renderer = Renderer(tokenizer)
    pairs, prompts = [], []
    for row in rows:
        document, chat = renderer.render(row), is_chat(row)
        for start, end in document.answers()[-1:]:
            prompt, reference = document.text[:start], document.text[start:end]
            pairs.append((prompt, reference.removesuffix(renderer.end_of_turn) if chat else reference))
            prompts.append(tokenizer.encode(prompt, add_special_tokens=not chat))
    order = sorted(range(len(pairs)), key=lambda i: len(prompts[i]))
    eos = model.generation_config.eos_token_id
    stops = sorted({tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None})

    answers: dict[int, Answer] = {}
    batches = [order[first : first + _BATCH] for first in range(0, len(order), _BATCH)]
    for batch in track(batches, "Answering", len(batches)):
        # Room for an answer twice as long as the longest expected, in this vocabulary.
        limit = 16 + 2 * max(len(tokenizer.tokenize(pairs[i][1])) for i in batch)
        for i, ids in zip(batch, _generate(model, [prompts[i] for i in batch], stops, limit), strict=True):
            length = next((n for n, token in enumerate(ids) if token in stops), len(ids))
            answers[i] = Answer(*pairs[i], tokenizer.decode(ids[:length]), ids[: length + 1], length < len(ids))
    return [answers[i] for i in range(len(pairs))]


@torch.no_grad()
def _generate(model: Any, prompts: list[list[int]], stops: list[int], limit: int) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = [[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.eval().generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=limit,
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    return output[:, width:].tolist()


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
        if document.parts[0][0] == "text":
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
