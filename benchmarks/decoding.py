"""Plain greedy or sampled decoding. Unlike `generate`, it drops each answer from the batch as it stops."""

from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopPLogitsWarper

TOKENS_A_BATCH, MAX_BATCH = 6_000, 96


class Answer(NamedTuple):
    text: str
    n_tokens: int
    """As generated, with the token that stopped it."""
    stopped: bool


def answers(model, tokenizer, prompts, max_characters, temperature=0, top_p=1.0):
    """An answer to each prompt's ids. The limit is on text, so that it is the same for any vocabulary."""
    torch.manual_seed(0)
    warpers = LogitsProcessorList()
    if temperature:
        warpers += [TemperatureLogitsWarper(float(temperature)), *([TopPLogitsWarper(top_p)] if top_p < 1 else [])]
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    found = {}
    while order:
        size = max(min(TOKENS_A_BATCH // len(prompts[order[-1]]), MAX_BATCH), 1)
        batch, order = order[-size:], order[:-size]
        written = _decode(model.eval(), tokenizer, [prompts[i] for i in batch], max_characters, warpers)
        found.update(zip(batch, written, strict=True))
    return [found[i] for i in range(len(prompts))]


@torch.no_grad()
def _decode(model, tokenizer, prompts, max_characters, warpers):
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left").to(model.device)
    mask, ids, cache = (ids >= 0).long(), ids.clamp(min=0), None
    written, lengths, live = [[] for _ in prompts], [0] * len(prompts), list(range(len(prompts)))
    context = model.config.max_position_embeddings
    while live and mask.shape[1] <= context:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        logits, cache = output.logits[:, -1].float(), output.past_key_values
        chosen = warpers(ids, logits).softmax(dim=1).multinomial(1)[:, 0] if warpers else logits.argmax(dim=1)
        going = []
        for row, (i, token) in enumerate(zip(live, chosen.tolist(), strict=True)):
            written[i].append(token)
            lengths[i] += len(tokenizer.decode([token]))
            if token != tokenizer.eos_token_id and lengths[i] < max_characters:
                going.append(row)
        if len(going) < len(live):
            cache.batch_select_indices(torch.tensor(going, dtype=torch.long))
        live, ids = [live[row] for row in going], chosen[going, None]
        mask = torch.cat((mask[going], torch.ones_like(ids)), dim=1)
    stops = [tokens[-1] == tokenizer.eos_token_id for tokens in written]
    return [
        Answer(tokenizer.decode(tokens[:-1] if stopped else tokens), len(tokens), stopped)
        for tokens, stopped in zip(written, stops, strict=True)
    ]
