"""Decide whether a run takes two stages, and hold what its second stage needs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.corpus.examples import Chat, Example, PlainText
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.reading.sources import Source, rows_of
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.rendering.roles import with_roles
from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.evaluation import Judging
from vocabx_hf.options import VocabXConfig
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.protection.free_text import prose_spans
from vocabx_hf.protection.keys import Protections, find_protections
from vocabx_hf.protection.names import NameFilter
from vocabx_hf.registry import CONTROL
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.processes import say
from vocabx_hf.vocabulary.learner import BaseModel

# Enough examples to tell what kind of answers the data has.
N_SAMPLED = 300
# The most examples that a model answers itself. More would add few phrases, and outlast the training.
MAX_ANSWERED = 50_000
# These cost the verdict a small part of what the own answers cost.
_MAX_JUDGED = 1_000
# Below this share of the answers' text, fusing prose less costs less than a second stage does.
_MIN_PROSE_SHARE = 0.1
# The second stage is as long as the first, but at most one epoch or, if that is more, this many steps.
# Half as many cost a point of chrF where the control knew its data by heart.
_AMPLE_STEPS = 600
# The new embeddings need this many. After 100, twice as many of a grader's answers departed from its control's.
_MIN_STEPS = 300
# It is at most this many times the first stage, so that a trial of a few steps stays short.
_MAX_STEPS_RATIO = 3
# Reminders add to the steps, unless the stage makes this many passes anyway.
_AMPLE_EPOCHS = 2

Learn = Callable[[VocabXConfig, Iterable[Example], Sequence[Example] | None], Vocabulary]
"""Takes the options, the examples to learn from, and those to measure the saving on."""


@dataclass
class Plan:
    """A swap that waits for `train`. Until then the model has its base's vocabulary, as a control does."""

    config: VocabXConfig
    learn: Learn
    base: BaseModel
    examples: Sequence[Example]
    output: Path
    """The folder that the control and the unfinished work go beside."""
    evaluation: Sequence[Example] = ()
    prompts: Sequence[Example] = ()
    judging: Judging = field(default_factory=Judging)
    max_length: int | None = None
    """If given, a longer example keeps its end. Otherwise it is cut as the trainer's settings say."""
    teacher: Any = None
    """A model or its name, which stands in for the first stage."""
    cache: Path | None = None
    """Where the model's answers are kept, if not beside the output."""
    max_new_tokens: int | None = None
    """The most tokens in one of the model's answers. By default the data says."""
    n_samples: int = 0
    """More answers to sample for each prompt."""
    max_judged: int | None = _MAX_JUDGED
    protections: Protections = field(init=False)

    def __post_init__(self) -> None:
        """What can fail does so now, and not after the first stage."""
        renderer = Renderer(self.base.tokenizer)
        self.examples = list(with_roles(self.examples, renderer, self.config.response_marker))
        self.evaluation = list(with_roles(self.evaluation, renderer, self.config.response_marker))
        self.protections = protections_of(self.examples, self.base, self.config)
        if self.config.vocabulary:
            self.learn(self.config, (), None)


def takes_two_stages(
    sample: Sequence[Example], base: BaseModel, config: VocabXConfig, has_prompts: bool, obstacle: str = ""
) -> bool:
    """`obstacle` says why no answers can be generated, if the caller knows of a reason."""
    if config.method == CONTROL or config.own_answers is False:
        if has_prompts:
            raise VocabXError("With own_answers=False or method='none', nothing would answer `prompts`. Leave it out.")
        return False
    sample = list(with_roles(sample, Renderer(base.tokenizer), config.response_marker))
    is_asked_for = config.own_answers is True or has_prompts
    if not (is_asked_for or _prose_share(sample, base) >= _MIN_PROSE_SHARE):
        return False
    if sum(isinstance(example, PlainText) for example in sample) > len(sample) / 2:
        obstacle = "the texts show no prompts (response_marker= can say where they end)"
    if obstacle:
        explain_one_stage(obstacle, is_asked_for)
    return not obstacle


def explain_one_stage(obstacle: str, is_asked_for: bool) -> None:
    if is_asked_for:
        raise VocabXError(f"The model cannot train on its own answers, since {obstacle}. Pass own_answers=False.")
    say(f"the model cannot train on its own answers, since {obstacle}. So less of the prose is fused.")


def second_stage_steps(n_first_steps: int, n_epoch_steps: int, own_share: float = 1) -> int:
    """`own_share` is that of the examples which are no reminders.

    >>> [second_stage_steps(*steps) for steps in [(10, 60), (100, 60), (700, 90), (1500, 800), (500, 9000)]]
    [30, 300, 600, 800, 500]
    >>> [second_stage_steps(*steps, own_share=0.75) for steps in [(100, 60), (300, 300), (1500, 1600)]]
    [300, 400, 1600]
    """
    n_useful = max(round(own_share * n_epoch_steps), _AMPLE_STEPS)
    n_needed = min(_MIN_STEPS, _MAX_STEPS_RATIO * n_first_steps)
    n_steps = max(min(n_first_steps, n_useful), n_needed)
    n_with_reminders = min(round(n_steps / own_share), _AMPLE_EPOCHS * n_epoch_steps)
    return max(n_steps, n_with_reminders)


def for_given_answers(config: VocabXConfig, examples: Sequence[Example], base: BaseModel) -> VocabXConfig:
    """The options for a vocabulary that will train on people's wording. One that is built already must suit that."""
    report = config.vocabulary and stored_report(os.fspath(config.vocabulary))
    if report and report.options.get("own_answers"):
        sample = with_roles(examples[:N_SAMPLED], Renderer(base.tokenizer), config.response_marker)
        answered = [example for example in sample if not isinstance(example, PlainText)]
        if _prose_share(answered, base) >= _MIN_PROSE_SHARE:
            raise VocabXError(
                f"The vocabulary in {config.vocabulary} was built for two stages, and this run takes one. On your "
                "answers' prose, the model would learn to repeat itself. Build it again with --own-answers false."
            )
    return config if config.method == CONTROL else replace(config, own_answers=False)


def protections_of(examples: Sequence[Example], base: BaseModel, config: VocabXConfig) -> Protections:
    """What an own answer must keep of the given one, whatever the vocabulary is allowed to fuse."""
    if not examples:
        return Protections(AnswerScanner(base.bpe.added_pattern), names=NameFilter([], base.bpe))
    documents = DocumentStore.of(map(Renderer(base.tokenizer).render, examples))
    named = {key: kind for key, kind in config.named_protections.items() if kind != "none"}
    return find_protections(documents, base.bpe, VocabXConfig(protect=named or None))


def _prose_share(sample: Sequence[Example], base: BaseModel) -> float:
    protections = protections_of(sample, base, VocabXConfig())
    documents = list(map(Renderer(base.tokenizer).render, sample))
    spans = prose_spans(documents, protections.kinds, protections.scanner)
    n_written = sum(len(text) for each in documents for role, text in each.parts if role in ("assistant", "text"))
    return sum(end - start for each in spans for start, end in each) / max(n_written, 1)


def read_prompts(prompts: Any, like: Sequence[Example]) -> list[Example]:
    """From a file's name, or from strings or rows. A string is a user's turn if the examples `like` are chats.

    A prompt with no system prompt gets the one that all of those have, without which it would be another task.
    """
    if prompts is None:
        return []
    is_chat = any(isinstance(example, Chat) for example in like)
    if isinstance(prompts, (str, os.PathLike)):
        source = Source(os.fspath(prompts))
        source.prompts_alone, prompts = True, source
    elif isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise VocabXError(f"prompts is a single {type(prompts).__name__}. Pass a list, a data set or a file's name.")
    examples = [parse_example(row, prompts_alone=True).unanswered() for row in rows_of(prompts)]
    bare = [example if isinstance(example, Chat) else {"prompt": example.texts()[0]} for example in examples]
    asked = [parse_example(each, chat=is_chat, prompts_alone=True).unanswered() for each in bare]
    system, *others = [each.system_turn if isinstance(each, Chat) else None for each in like] or [None]
    if not system or any(other != system for other in others):
        return asked
    return [each.with_system_turn(system) if isinstance(each, Chat) else each for each in asked]
