"""Plain greedy or sampled decoding. Unlike `generate`, it drops each answer from the batch as it stops."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from benchmarks.measures import Answer

# These two bound the memory of a batch: of long prompts, and of short ones.
MAX_PROMPT_TOKENS_A_BATCH = 6_000
MAX_BATCH_SIZE = 96


def answers(model, tokenizer, prompts, max_characters, temperature=0):
    """An answer to each prompt's ids. The limit is on text, so that it is the same for any vocabulary."""
    torch.manual_seed(0)
    model.eval()
    waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    found = {}
    while waiting:
        longest = len(prompts[waiting[-1]])
        size = max(min(MAX_PROMPT_TOKENS_A_BATCH // longest, MAX_BATCH_SIZE), 1)
        batch = waiting[-size:]
        del waiting[-size:]
        written = _decode(model, tokenizer, [prompts[i] for i in batch], max_characters, temperature)
        found.update(zip(batch, written, strict=True))
    return [found[i] for i in range(len(prompts))]


@torch.no_grad()
def _decode(model, tokenizer, prompts, max_characters, temperature):
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left").to(model.device)
    mask = (ids >= 0).long()
    ids = ids.clamp(min=0)
    caches = {}
    written = [[] for _ in prompts]
    n_characters = [0] * len(prompts)
    unfinished = list(range(len(prompts)))
    while unfinished and mask.shape[1] <= model.config.max_position_embeddings:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1, **caches)
        # Its name differs between releases.
        caches = {name: each for name, each in output.items() if isinstance(each, Cache)}
        (cache,) = caches.values()
        chosen = _choose(output.logits[:, -1].float(), temperature)
        kept_rows = []
        for row, (i, token) in enumerate(zip(unfinished, chosen.tolist(), strict=True)):
            written[i].append(token)
            n_characters[i] += len(tokenizer.decode([token]))
            if token != tokenizer.eos_token_id and n_characters[i] < max_characters:
                kept_rows.append(row)
        if len(kept_rows) < len(unfinished):
            cache.batch_select_indices(torch.tensor(kept_rows, dtype=torch.long))
        unfinished = [unfinished[row] for row in kept_rows]
        ids = chosen[kept_rows, None]
        mask = torch.cat((mask[kept_rows], torch.ones_like(ids)), dim=1)
    return [_as_answer(tokenizer, tokens) for tokens in written]


def _choose(logits, temperature):
    if not temperature:
        return logits.argmax(dim=1)
    return (logits / temperature).softmax(dim=1).multinomial(1)[:, 0]


def _as_answer(tokenizer, tokens):
    stopped = tokens[-1] == tokenizer.eos_token_id
    text = tokenizer.decode(tokens[:-1] if stopped else tokens)
    return Answer(text, len(tokens), stopped)
