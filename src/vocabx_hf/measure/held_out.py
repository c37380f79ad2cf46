"""Choose the answers that a verdict may rest on: each distinct prompt once, and none that a model was trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import PromptKey, SeenPrompts, requests_tell_apart
from vocabx_hf.corpus.split import set_aside
from vocabx_hf.errors import VocabXError
from vocabx_hf.progress import warn


@dataclass(frozen=True)
class HeldOut:
    turns: Sequence[Example]
    """One for each answer, with all that comes before it."""
    chat_numbers: Sequence[int]
    """Which example each turn is from. The turns of one chat are one piece of evidence."""
    description: str = "held-out examples"
    is_unseen: bool = True
    """Whether neither model trained on them, as far as is known. Otherwise no verdict passes."""

    @classmethod
    def of(cls, examples: Iterable[Any], seen: SeenPrompts, renderer: Renderer) -> HeldOut:
        answered = [example for example in map(parse_example, examples) if any(example.turns())]
        if not answered:
            raise VocabXError(
                "The data has no prompt with an answer to compare with. Give chats, or prompts and completions."
            )
        n_answers = sum(len(list(example.turns())) for example in answered)
        unseen = [
            (number, turn)
            for number, example in enumerate(answered)
            if not seen.has_text(example, renderer)
            for turn in example.turns()
            if not seen.has_prompt(turn)
        ]
        if not unseen:
            raise VocabXError("Every evaluation example is a training example too. Give some that neither model saw.")

        keys = [PromptKey.of(turn) for _, turn in unseen]
        by_request = requests_tell_apart(keys)
        distinct: dict[int, tuple[int, Example]] = {}
        for key, numbered in zip(keys, unseen, strict=True):
            distinct.setdefault(key.request if by_request else key.whole, numbered)
        if len(distinct) < n_answers:
            warn(
                f"{len(distinct):,} of {n_answers:,} answers are judged. A model was trained on the prompts of "
                f"{n_answers - len(unseen):,}, and {len(unseen) - len(distinct):,} repeat an earlier prompt."
            )
        return cls([turn for _, turn in distinct.values()], [number for number, _ in distinct.values()])

    def where(self, keeps: Callable[[Example], bool]) -> HeldOut | None:
        """With only these turns, or None if there is none."""
        kept = [at for at, turn in enumerate(self.turns) if keeps(turn)]
        turns, numbers = [self.turns[at] for at in kept], [self.chat_numbers[at] for at in kept]
        return replace(self, turns=turns, chat_numbers=numbers) if kept else None

    @property
    def n_examples(self) -> int:
        return len(set(self.chat_numbers))


def split_by_prompt(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """(training examples, a tenth to judge the trained model on). No prompt is on both sides."""
    by_request = requests_tell_apart(list(map(PromptKey.of, examples)))
    key_of = attrgetter("request" if by_request else "whole")
    return set_aside(examples, lambda example: key_of(PromptKey.of(example)), seed)
