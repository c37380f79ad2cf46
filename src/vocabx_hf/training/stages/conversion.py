"""All that a second stage takes from its control or teacher: answers to train on, and answers to be judged against.

The callback, `adapt` and `distill` all come through here. They differ only in what then trains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import PromptKey, SeenPrompts
from vocabx_hf.folders import ANSWERS_FILE, work_folder
from vocabx_hf.measure.evaluation import compare
from vocabx_hf.measure.generation import LengthLimit
from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.measure.verdict import MIN_EXAMPLES
from vocabx_hf.report import sections
from vocabx_hf.training.processes import say
from vocabx_hf.training.stages.answerer import Answerer, Prompt
from vocabx_hf.training.stages.own_answers import AnswerRewriter
from vocabx_hf.training.stages.plan import Plan

# Examples that the control trained on can only show damage, so at most this many are kept out of the second stage.
_MAX_SET_ASIDE = 200


class Conversion:
    def __init__(self, plan: Plan, answerer: Answerer, taught: SeenPrompts, max_length: int) -> None:
        """Has the control answer. `taught` is what that is known to have trained on."""
        self._plan, self._taught, self._max_length = plan, taught, max_length
        self._renderer = Renderer(plan.base.tokenizer)
        rewriter = AnswerRewriter(answerer, plan.protections, max_length, plan.config.seed)

        judged = self._examples_to_judge()
        examples = _without(plan.examples, judged)
        self.held_out = self._held_out(judged, examples, rewriter)
        """None if there is nothing to judge on."""
        self.own = rewriter.rewrite(examples, self._more_prompts(examples, judged), plan.max_new_tokens)
        say(self.own.summary)
        self.config = replace(plan.config, own_answers=self.own.are_enough)
        """For learning the vocabulary."""
        self.seen = SeenPrompts.of(self.own.examples[len(examples) - self.own.n_left_out :], self._renderer)
        """The prompts that the second stage adds to the given ones."""

        turns = self.held_out.turns if self.held_out else ()
        self._cap = LengthLimit.of(plan.base.tokenizer, turns, plan.max_new_tokens)
        self._control = answerer.answers_to_judge(turns, self._cap)
        pairs = zip(turns, self._control, strict=True)
        self.measured = [turn.answered(each.text) for turn, each in pairs if each.stopped and each.text.strip()]
        """The judged turns with the control's answers, on which the vocabulary's saving is measured."""

    def judge(
        self, answer: Callable[[Sequence[Example], LengthLimit], list[Answer]], folder: Path | None
    ) -> sections.Evaluation | None:
        """Have the new model `answer`, and put the verdict in its `folder`. Only one process gives the folder."""
        if not self.held_out:
            return None
        adapted = answer(self.held_out.turns, self._cap)
        if folder is None:
            return None
        answers_file = work_folder(self._plan.output) / ANSWERS_FILE
        return compare(str(folder), self.held_out, self._control, adapted, self._plan.judging, answers_file)

    def _examples_to_judge(self) -> list[Example]:
        """The evaluation's, or else a tenth of the data. They are new to the control, where enough are."""
        plan = self._plan
        if unseen := list(filter(self._is_new, plan.evaluation)):
            return unseen[: plan.max_judged]
        pool = [example for example in plan.examples if any(example.turns())]
        if plan.teacher is not None and len(plan.prompts) > len(pool):
            pool = list(plan.prompts)
        new = list(filter(self._is_new, pool))
        are_enough = len(new) >= min(MIN_EXAMPLES, len(pool))
        pool = new if are_enough else pool
        if len(set(map(_key, pool))) < 2:
            return []
        aside = split_by_prompt(pool, plan.config.seed)[1]
        return aside[: plan.max_judged if are_enough else _MAX_SET_ASIDE]

    def _is_new(self, example: Example) -> bool:
        asked = example.turns() if example.has_answer else [example]
        return not (all(map(self._taught.has_prompt, asked)) or self._taught.has_text(example, self._renderer))

    def _held_out(
        self, judged: Sequence[Example], examples: Sequence[Example], rewriter: AnswerRewriter
    ) -> HeldOut | None:
        labelled, description = [each for each in judged if any(each.turns())], HeldOut.description
        if len(labelled) <= len(judged) / 2:
            # Against its own greedy answers the teacher would be perfect. A sample is as far from both models.
            sampled = [Prompt(each.unanswered(), draw=1) for each in _distinct(judged)]
            labelled = rewriter.answered(sampled, self._plan.max_new_tokens)
            description = "held-out prompts, against answers sampled from the teacher"
        if not labelled:
            return None

        if all(map(self._is_new, labelled)):
            seen = self._taught | SeenPrompts.of(examples, self._renderer)
            held_out = replace(HeldOut.of(labelled, seen, self._renderer), description=description)
        else:
            held_out = HeldOut.of(labelled, SeenPrompts(), self._renderer)
            held_out = replace(held_out, description="examples that the control trained on", is_unseen=False)
        return held_out.where(self._fits)

    def _fits(self, turn: Example) -> bool:
        prompt = self._renderer.question(turn).prompt
        return len(self._plan.base.tokenizer.encode(prompt, verbose=False)) < self._max_length

    def _more_prompts(self, examples: Sequence[Example], judged: Sequence[Example]) -> list[Prompt]:
        """Less those of the evaluation, which is often drawn from the same logs."""
        plan = self._plan
        evaluation = [*plan.evaluation, *judged, *(self.held_out.turns if self.held_out else ())]
        reserved = SeenPrompts.of(evaluation if plan.prompts else (), self._renderer)
        prompts = _distinct(each for each in _without(plan.prompts, evaluation) if not reserved.has_prompt(each))
        draws = range(1, plan.n_samples + 1)
        sampled = [Prompt(each.unanswered(), draw=draw) for draw in draws for each in _distinct([*examples, *prompts])]
        return [*map(Prompt, prompts), *sampled]


def _key(example: Example) -> int:
    return PromptKey.of(example).whole


def _distinct(examples: Iterable[Example]) -> list[Example]:
    return list({_key(example): example for example in examples}.values())


def _without(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    keys = set(map(_key, others))
    return [example for example in examples if _key(example) not in keys]
