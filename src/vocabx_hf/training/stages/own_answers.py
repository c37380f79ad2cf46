"""Put a model's own wording in place of the prose of its training answers, and keep all that is true from the data.

People word one thing in many ways, and a macro must commit to several words at once. Trained on their answers, it
learns a mixture, which greedy decoding turns into repeats or stops short of. A model's greedy answers have one wording
for each prompt. This is sequence-level distillation (Kim and Rush, 2016).

The model is given each answer's opening, up to its prose. What it writes is taken only if it stops and is faithful.
An example with no such answer is left out: the model has learnt from it already, and it would bring the mixture back.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from vocabx_hf.corpus.examples import Chat, Example
from vocabx_hf.corpus.examples.messages import calls_of
from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.scoring import json_values
from vocabx_hf.measure.writing import repeats_a_phrase
from vocabx_hf.protection.free_text import prose_spans
from vocabx_hf.protection.keys import Protections
from vocabx_hf.training.processes import say
from vocabx_hf.training.stages.answerer import Answerer, Prompt
from vocabx_hf.training.stages.engines import Written
from vocabx_hf.training.stages.faithfulness import Faithfulness, as_document

# Each round puts one more label right. The article's grader has five.
_MAX_ROUNDS = 8
# An answer that is this much longer than any in the data has run away.
_SPARE_TOKENS = 16
# Pythia-70m did better than its control on the half of the answers that it had put in its own words. This allows for a
# somewhat weaker model. The verdict checks each run.
_MIN_OWN_SHARE = 1 / 3
# For data that has prompts alone.
_DEFAULT_LIMIT = 512
_ESCAPE = re.compile(r"\\.")

_Label = tuple[str, str | None]
_PROSE: _Label = ("", None)


class OwnAnswers(NamedTuple):
    examples: list[Example]
    n_own: int
    """The answers that the model wrote."""
    n_given: int
    """The answers with prose that stay as the data has them."""
    n_left_out: int = 0
    """The examples for which the model had no faithful answer."""
    reminders: Sequence[Example] = ()
    """Answers of which only the labels or the escapes are learnt. They add nothing to the vocabulary."""

    @property
    def training_examples(self) -> list[Example]:
        return [*self.examples, *self.reminders]

    @property
    def are_enough(self) -> bool:
        """Whether prose may be fused freely."""
        return self.n_own >= _MIN_OWN_SHARE * (self.n_own + self.n_given)

    @property
    def summary(self) -> str:
        sentences = [f"{self.n_own:,} answers are in the model's own words."]
        if self.n_left_out:
            sentences.append(f"{self.n_left_out:,} examples are left out of this stage, for want of a faithful one.")
        if self.reminders:
            sentences.append(f"{len(self.reminders):,} answers teach only their labels or their JSON escapes.")
        if self.n_given:
            sentences.append(f"{self.n_given:,} answers stay as the data has them.")
        if not self.are_enough:
            sentences.append("As those are so many, less of the prose is fused.")
        return " ".join(sentences)


@dataclass
class _Draft:
    """One answer on its way."""

    turn: Example
    prompt: str
    reference: str
    opening: str = ""
    """The reference up to its prose."""
    prefill: str = ""
    has_prose: bool = False
    labels_lead: bool = False
    """Whether its prose explains labels that come first. Prose that leads up to a label must reach it unaided."""
    labels: set[_Label] = field(default_factory=set)
    written: Written | None = None
    """The model's latest answer, faithful or not."""
    own: str | None = None


class AnswerRewriter:
    def __init__(self, answerer: Answerer, protections: Protections, max_length: int, seed: int = 0) -> None:
        """`protections` were found in the given answers. A prompt beyond `max_length` is not answered."""
        self._answerer, self._protections, self._max_length = answerer, protections, max_length
        self._tokenizer, self._renderer = answerer.tokenizer, answerer.renderer
        self._kinds, self._seed = protections.kinds, seed

    def rewrite(self, examples: Sequence[Example], prompts: Sequence[Prompt], limit: int | None = None) -> OwnAnswers:
        """`prompts` have no answers. `limit` is the most tokens in one; by default the data says."""
        by_example = [list(map(self._draft, example.turns())) for example in examples]
        drafts = [draft for each in by_example for draft in each]
        self._faithfulness = Faithfulness(self._protections, ((draft.prompt, draft.reference) for draft in drafts))
        self._find_prose(drafts)
        for draft in drafts:
            draft.labels = self._labels(draft)
        longest = max((len(self._tokenizer.tokenize(draft.reference)) for draft in drafts), default=0)
        limit = limit or (longest + _SPARE_TOKENS if drafts else _DEFAULT_LIMIT)

        waiting = [draft for draft in drafts if draft.has_prose and self._can_answer(draft)]
        for _ in range(_MAX_ROUNDS):
            asked = [Prompt(draft.turn, self._healed(draft)) for draft in waiting]
            answers = zip(waiting, self._answerer.answer(asked, limit), strict=True)
            waiting = [draft for draft, written in answers if self._needs_another_round(draft, written)]

        self._refuse_missing_names(drafts)
        answered = self.answered(prompts, limit)
        covered = self._covered_labels(drafts)
        self._refuse_curt_answers(drafts, covered)
        kept, left_out = [], list[_Draft]()
        for example, each in zip(examples, by_example, strict=True):
            if each and all(self._can_go(draft, covered) for draft in each):
                left_out += each
            else:
                kept.append((example, each))
        replaced = [draft for draft in drafts if draft.own is not None]
        reminders = [*map(self._label_reminder, left_out), *map(_escape_reminder, replaced + left_out)]
        rewritten = [example.with_answers([draft.own for draft in each]) for example, each in kept]
        n_own = sum(draft.own is not None for draft in drafts)
        n_given = sum(draft.has_prose for _, each in kept for draft in each) - n_own
        n_left_out = len(examples) - len(kept)
        return OwnAnswers(rewritten + answered, n_own + len(answered), n_given, n_left_out, [*filter(None, reminders)])

    def answered(self, prompts: Sequence[Prompt], limit: int | None) -> list[Example]:
        """The prompts with the model's answers, which there is no reference to hold to.

        Those that repeat themselves or do not stop are left out. If most do, that is the task's or the limit's doing.
        """
        limit = limit or _DEFAULT_LIMIT
        prompts = [prompt for prompt in prompts if self._can_answer(self._draft(prompt.turn))]
        written = self._answerer.answer(prompts, limit, self._seed)
        n_cut = sum(not each.stopped for each in written)
        keeps_cut = n_cut > len(written) / 2
        keeps_repeats = sum(repeats_a_phrase(each.text) for each in written) > len(written) / 2
        if n_cut:
            fate = "They are trained on as far as they go" if keeps_cut else "They are left out"
            say(f"{n_cut:,} of the model's {len(written):,} answers did not stop within {limit:,} tokens. {fate}.")
        return [
            replace(prompt.turn.answered(text), is_unfinished=not stopped)
            for prompt, (text, stopped) in zip(prompts, written, strict=True)
            if (stopped or keeps_cut) and (keeps_repeats or not repeats_a_phrase(text))
            if self._survives_template(prompt.turn, text)
        ]

    def _refuse_missing_names(self, drafts: Sequence[_Draft]) -> None:
        """In a script without capitals. If most answers lack some, those are rare words that the task lets one omit."""
        has_names = self._faithfulness.has_caseless_names
        checked = [(draft, has_names(draft.own, draft.prompt, draft.reference)) for draft in drafts if draft.own]
        lacking = [draft for draft, outcome in checked if outcome is False]
        if len(lacking) <= sum(outcome is True for _, outcome in checked):
            for draft in lacking:
                draft.own = None

    def _covered_labels(self, drafts: Sequence[_Draft]) -> set[_Label]:
        """Those that enough of the model's own answers have. The others would be forgotten without the given ones."""
        n_answers, n_own = Counter[_Label](), Counter[_Label]()
        for draft in drafts:
            n_answers.update(draft.labels)
            n_own.update(draft.labels if draft.own is not None or not draft.has_prose else ())
        return {label for label in n_answers if n_own[label] >= _MIN_OWN_SHARE * n_answers[label]}

    def _refuse_curt_answers(self, drafts: Sequence[_Draft], covered: set[_Label]) -> None:
        """Keep the answers that are taken as long, on average, as all that the model wrote.

        A long answer has more places to repeat itself or to get a value wrong, so the faithful ones are the short
        ones. Trained on those, a model says less than its control. So those that fall furthest short of their
        references go too, but never more than half of those with any one label.
        """
        taken = [(draft, len(draft.own)) for draft in drafts if draft.own is not None]
        if not taken:
            return
        usual = fmean(len(draft.written.text) for draft in drafts if draft.written and draft.written.stopped)
        if all(length < usual for _, length in taken):  # No choice among them would be long enough.
            return
        shortfall = sum(usual - length for _, length in taken)
        n_taken = Counter(label for draft, _ in taken for label in draft.labels)
        n_refused = Counter[_Label]()
        for draft, length in sorted(taken, key=lambda each: each[1] / len(each[0].reference)):
            labels = draft.labels
            is_curt = length < min(usual, len(draft.reference))
            can_go = labels <= covered and all(n_refused[label] < n_taken[label] // 2 for label in labels)
            if is_curt and can_go and shortfall >= usual - length:
                shortfall -= usual - length
                n_refused.update(labels)
                draft.own = None

    def _labels(self, draft: _Draft) -> set[_Label]:
        """The answer's keys, each decision with its value, and one label that all prose has."""
        values = self._faithfulness.values(draft.reference)
        labels = {(each.key, each.text if self._kinds[each.key] == "decision" else None) for each in values}
        return labels | {_PROSE} if draft.has_prose else labels

    def _can_go(self, draft: _Draft, covered: set[_Label]) -> bool:
        is_refused = draft.has_prose and draft.own is None and self._can_answer(draft)
        return is_refused and draft.labels <= covered

    def _label_reminder(self, draft: _Draft) -> Example | None:
        """The refused answer, to be learnt up to its prose.

        The faithful answers are the easy ones. After several passes over those alone, a model's labels get worse.
        The answer is the model's, and not the reference, so that a macro that runs on into the prose is its usual one.
        """
        if not (draft.labels_lead and draft.written and self._survives_template(draft.turn, draft.written.text)):
            return None
        turn = draft.turn.answered(draft.written.text)
        has_true_labels = self._renderer.question(turn).reference.startswith(draft.opening)
        return replace(turn, learnt_spans=[(0, len(draft.opening))]) if has_true_labels else None

    def _draft(self, turn: Example) -> _Draft:
        question = self._renderer.question(turn)
        return _Draft(turn, question.prompt, question.reference)

    def _find_prose(self, drafts: Sequence[_Draft]) -> None:
        documents = [as_document(draft.reference) for draft in drafts]
        for draft, prose in zip(drafts, prose_spans(documents, self._kinds, self._protections.scanner), strict=True):
            draft.has_prose = bool(prose)
            if prose:
                first = min(prose)[0]
                draft.opening = draft.prefill = draft.reference[:first]
                leading = (value for value in self._faithfulness.values(draft.reference) if value.start < first)
                draft.labels_lead = any(self._kinds[value.key] == "decision" for value in leading)

    def _can_answer(self, draft: _Draft) -> bool:
        """A call comes from the data whole, with any words beside it."""
        has_calls = isinstance(draft.turn, Chat) and calls_of(draft.turn.messages[-1])
        n_tokens = len(self._tokenizer.encode(draft.prompt + draft.reference, verbose=False))
        return not has_calls and n_tokens < self._max_length

    def _healed(self, draft: _Draft) -> str:
        """The prefill without its last token, which the prose might have joined."""
        encoded = self._tokenizer(draft.prefill, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in encoded["offset_mapping"]]
        ends_in_label = draft.prefill[-1:].isalnum()
        return draft.prefill if ends_in_label or not starts else draft.prefill[: starts[-1]]

    def _needs_another_round(self, draft: _Draft, written: Written) -> bool:
        """Take the answer, refuse it, or put its first wrong value right in a longer prefill."""
        draft.written = written
        text = written.text
        pairs = zip_longest(self._faithfulness.values(text), self._faithfulness.values(draft.reference))
        ours, true = next((pair for pair in pairs if not all(pair) or pair[0][:2] != pair[1][:2]), (None, None))
        if not (ours or true):
            is_faithful = written.stopped and self._faithfulness.holds(text, draft.prompt, draft.reference)
            if is_faithful and self._survives_template(draft.turn, text):
                draft.own = text
            return False
        if not (draft.labels_lead and ours and true and ours.key == true.key and ours.start >= len(draft.prefill)):
            return False
        # The character after the value closes it.
        draft.prefill = text[: ours.start] + draft.reference[true.start :][: len(true.text or "") + 1]
        return True

    def _survives_template(self, turn: Example, text: str) -> bool:
        """A template may drop a part of an answer, or refuse it."""
        with suppress(VocabXError):
            rendered = self._renderer.question(turn.answered(text)).reference
            return bool(text.strip()) and "".join(text.split()) in "".join(rendered.split())
        return False


def _escape_reminder(draft: _Draft) -> Example | None:
    """The given answer, to be learnt at the JSON escapes that the model's own lacks.

    Greedy answers seldom quote anything. Trained on those alone, a model forgets to escape a quote when it does.
    """
    lacking = [match.span() for match in _ESCAPE.finditer(draft.reference) if match[0] not in (draft.own or "")]
    return replace(draft.turn, learnt_spans=lacking) if lacking and json_values(draft.reference) else None
