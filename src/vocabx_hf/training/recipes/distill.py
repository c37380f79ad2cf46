"""`vocabx distill`: convert a fine-tuned model, trying smaller vocabularies until one is as good as the teacher.

All that takes long is kept beside the output folder as it is done, so a run that was stopped goes on from there.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples import Example, PlainText
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, has_adapter, has_weights, work_folder
from vocabx_hf.folders.writing import atomic_folder, check_not_base, set_beside
from vocabx_hf.measure.evaluation import Judging, compare
from vocabx_hf.measure.generation import LengthLimit
from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
from vocabx_hf.measure.verdict import MIN_EXAMPLES
from vocabx_hf.options import FinetuneConfig, VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report import PASSING, Report, change, sections
from vocabx_hf.tokenizer.loading import context_of, load_tokenizer, reading, repo_config, repo_file, stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.recipes.adapt import Job, adapt_model, digest_of, would_displace_better
from vocabx_hf.training.stages.answerer import Answerer, Prompt, identity_of
from vocabx_hf.training.stages.engines import Engines
from vocabx_hf.training.stages.own_answers import AnswerRewriter, OwnAnswers
from vocabx_hf.training.stages.plan import protections_of
from vocabx_hf.training.stages.running import SECOND_STAGE_RATE
from vocabx_hf.vocabulary.learner import BaseModel

# Each further attempt asks a token to occur in this many times as many examples.
_STEP = 4


@dataclass(frozen=True)
class Conversion:
    config: VocabXConfig
    recipe: FinetuneConfig
    n_samples: int
    max_new_tokens: int
    n_attempts: int
    judging: Judging
    backend: str | None = None
    """What the teacher answers on. By default `Engines` chooses."""


def whole_teacher(name: str, output: Path) -> str:
    """The model's own name; or if it is an adapter, that of a merged copy with its base's licence."""
    if not has_adapter(Path(name)) or has_weights(Path(name)):
        return name
    from peft import AutoPeftModelForCausalLM

    config = repo_config(name, "adapter_config.json")
    base, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    check_not_base(output, base)
    merged = work_folder(output) / Path(name).resolve().name
    with stage("Merging the adapter"), reading(base, revision), atomic_folder(merged) as draft:
        AutoPeftModelForCausalLM.from_pretrained(name, dtype="auto").merge_and_unload().save_pretrained(draft)
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        (load_tokenizer(name) if has_tokenizer else load_tokenizer(base, revision=revision)).save_pretrained(draft)
        (SeenPrompts.load(name) | SeenPrompts.load(base)).save(draft)
        copy_licences(base, draft, draft)
        card = repo_file(base, "README.md")
        if card:
            shutil.copyfile(card, draft / "README.md")
    return str(merged)


class Search:
    def __init__(
        self,
        teacher: str,
        base: BaseModel,
        learn: Callable[[VocabXConfig, Any], Vocabulary],
        plan: Conversion,
        output: Path,
    ) -> None:
        self._teacher, self._tokenizer, self._learn, self._plan = teacher, base.tokenizer, learn, plan
        self._base = base
        self._output, self._work = output, work_folder(output)
        self._identity = identity_of(teacher)
        self._answerer = Answerer(Engines(teacher, base.tokenizer, backend=plan.backend), self._identity, self._work)

    def run(self, examples: Sequence[Example], eval_examples: Sequence[Example] | None) -> tuple[Report, Path]:
        """The report and the folder of the first attempt that passes, or else of the best."""
        own, validation = self._data(examples, eval_examples)
        plan, best, earlier = self._plan, None, None
        n_attempts = 1 if plan.config.vocabulary else plan.n_attempts
        for number in range(1, n_attempts + 1):
            config = replace(plan.config, own_answers=own.are_enough)
            if number > 1:
                config = replace(config, min_examples=config.resolved_preset.min_examples * _STEP ** (number - 1))
            vocabulary = self._learn(config, own.examples)
            if vocabulary.report.fingerprint == earlier:
                continue
            earlier = vocabulary.report.fingerprint

            folder = self._trained(vocabulary, own.training_examples)
            cap = LengthLimit(self._tokenizer, plan.max_new_tokens)
            theirs = self._answerer.answers_to_judge(validation.turns, cap)
            student = Answerer(Engines(str(folder), load_tokenizer(str(folder))), folder.name, self._work)
            ours = student.answers_to_judge(validation.turns, cap)
            result = compare(str(folder), validation, theirs, ours, plan.judging, self._work / ANSWERS_FILE)
            warn(
                f"attempt {number} of {n_attempts}, with {len(vocabulary.report.new_tokens):,} new tokens, is "
                f"{result['verdict']}. Generated tokens: {change(result['generated_tokens'])}. {result['reason']}"
            )
            if best is None or _rank(result) > best[0]:
                best = _rank(result), folder
            if result["verdict"] in PASSING:
                break
        assert best
        return self._install(best[1])

    def _data(self, examples: Sequence[Example], given: Sequence[Example] | None) -> tuple[OwnAnswers, HeldOut]:
        everything = (*examples, *(given or ()))
        if any(isinstance(example, PlainText) for example in everything):
            raise VocabXError("Plain text has no prompt for the teacher to answer. Give chats, or a `prompt` column.")
        if any(example.images for example in everything):
            raise VocabXError("The data holds images, which a teacher is not shown. Train with `vocabx adapt`.")
        renderer, taught = Renderer(self._tokenizer), SeenPrompts.load(self._teacher)
        examples, validation = self._split(examples, given, taught)

        answered = [example for example in examples if example.has_answer]
        unanswered = [example for example in examples if example.awaits_answer]
        asked = [Prompt(example.unanswered()) for example in _distinct(unanswered)]
        draws = range(1, self._plan.n_samples + 1)
        asked += [Prompt(example.unanswered(), draw=draw) for draw in draws for example in _distinct(examples)]

        config, limit = self._plan.config, self._plan.max_new_tokens
        protections = protections_of(answered, self._base, config)
        rewriter = AnswerRewriter(self._answerer, protections, context_of(self._teacher) or sys.maxsize, config.seed)
        own = rewriter.rewrite(answered, asked, limit)
        warn(own.summary)
        training = own.training_examples

        labelled, description = [each for each in validation if not each.awaits_answer], "validation examples"
        if len(labelled) <= len(validation) / 2:
            # Against its own greedy answers the teacher would be perfect. A sample is as far from both models.
            questions = _distinct(validation)
            labelled = rewriter.answered([Prompt(each.unanswered(), draw=1) for each in questions], limit)
            description = "validation prompts, against answers sampled from the teacher"
        if not (training and labelled):
            raise VocabXError(
                "The teacher left no usable answer to train on, or none to judge on. Check that it was fine-tuned for "
                "these prompts and this template (--chat), and that --eval-data does not hold them all."
            )

        seen = SeenPrompts.of(training, renderer)
        if all(map(taught.has_prompt, labelled)):
            held_out = HeldOut.of(labelled, seen, renderer)
            return own, replace(held_out, description="examples that the teacher trained on", is_unseen=False)
        return own, replace(HeldOut.of(labelled, seen | taught, renderer), description=description)

    def _split(
        self, examples: Sequence[Example], given: Sequence[Example] | None, taught: SeenPrompts
    ) -> tuple[Sequence[Example], Sequence[Example]]:
        """(training, validation). The latter are new to the teacher too, where there are enough such."""
        if given is not None:
            held_out = set(map(_question, given))
            return [example for example in examples if _question(example) not in held_out], given
        new = [example for example in examples if not taught.has_prompt(example)]
        if len(new) < min(MIN_EXAMPLES, len(examples)):
            return split_by_prompt(examples, self._plan.config.seed)
        training, validation = split_by_prompt(new, self._plan.config.seed)
        return [*training, *filter(taught.has_prompt, examples)], validation

    def _trained(self, vocabulary: Vocabulary, training: Sequence[Example]) -> Path:
        recipe = replace(self._plan.recipe, rate_factor=SECOND_STAGE_RATE)
        job = Job(self._teacher, training, recipe, disabled_steps=self._plan.config.disabled_steps)
        folder = self._work / f"attempt-{digest_of(self._identity, vocabulary.report.fingerprint, job)}"
        if not has_weights(folder):
            with atomic_folder(folder) as draft:
                adapt_model(job, lambda: vocabulary, draft)
        return folder

    def _install(self, folder: Path) -> tuple[Report, Path]:
        """The attempts' weights then go. The teacher's answers stay, for another run."""
        report, place = stored_report(str(folder)), self._output
        assert report
        if would_displace_better(report, self._output):
            place = set_beside(folder, self._output, "worse")
        else:
            with atomic_folder(self._output) as draft:
                shutil.copytree(folder, draft, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)
                write_report(report, draft)  # Into the output's own README.md, if it has one.
        for path in self._work.glob("attempt-*"):
            shutil.rmtree(path)
        return report, place


def _question(example: Example) -> str:
    return str(example.unanswered().to_row())


def _distinct(examples: Sequence[Example]) -> list[Example]:
    return list({_question(example): example for example in examples}.values())


def _rank(result: sections.Evaluation) -> tuple[bool, bool, float]:
    worst = min(each["difference"] for each in result["metrics"])
    return result["verdict"] in PASSING, result["verdict"] != "worse", worst
