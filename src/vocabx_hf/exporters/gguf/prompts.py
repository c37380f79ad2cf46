"""The prompts on which llama.cpp's ids are compared with the folder's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import warn
from vocabx_hf.tokenizer.checks import sample_texts

MAX_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class Prompt:
    text: str
    chat: bool
    """Whether the text has been through the chat template, and so gets no more special tokens."""


def read_prompts(data: str, tokenizer: FastTokenizer, **reading: Any) -> list[Prompt]:
    """What comes before each example's last answer. Plain text counts whole."""
    renderer, n_characters = Renderer(tokenizer), 0
    prompts: list[Prompt] = []
    for example in Source(data, prompts_alone=True, **reading):
        if n_characters > MAX_CHARACTERS:
            warn(f"Only the first {len(prompts):,} prompts of {data} are checked.")
            break
        question = renderer.question(example)
        prompts.append(Prompt(question.prompt, question.is_chat))
        n_characters += len(prompts[-1].text)
    if not prompts:
        raise VocabXError(f"{data} holds no examples. Give --data a file of the prompts that the model will get.")
    return prompts


def made_up_prompts(tokenizer: FastTokenizer) -> list[Prompt]:
    """Awkward texts and the tokenizer's own tokens, each as a user's message."""
    texts = sample_texts(tokenizer)
    if not tokenizer.chat_template:
        return [Prompt(text, False) for text in texts]
    renderer = Renderer(tokenizer)
    return [Prompt(renderer.apply([{"role": "user", "content": text}], True), True) for text in texts]
