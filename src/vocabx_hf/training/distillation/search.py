"""`vocabx distill`: convert a fine-tuned model, trying smaller vocabularies until one is as good as the teacher.

All that takes long is kept beside the output folder as it is done, so a run that was stopped goes on from there.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples.example import Example, PlainText
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import ANSWERS_FILE, has_adapter, has_weights, work_folder
from vocabx_hf.folders.guards import check_not_base, set_beside
from vocabx_hf.folders.writing import atomic_write, replacing
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.measure.evaluation import Judging, answers_of, compare
from vocabx_hf.measure.generation import Cap
from vocabx_hf.measure.held_out import HeldOut, split_by_prompt
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.measure.verdict import MIN_EXAMPLES
from vocabx_hf.options import FinetuneConfig, VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report import PASSING, Report, change, sections
from vocabx_hf.report.digests import digest_of_folder
from vocabx_hf.tokenizer.loading import load_tokenizer, reading, repo_config, repo_file, stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.distillation.answers import Answerer
from vocabx_hf.training.recipes.adapt import Job, adapt_model
from vocabx_hf.training.recipes.with_control import would_displace_better

# Each further attempt asks a token to occur in this many times as many examples.
_STEP = 4


@dataclass(frozen=True)
class Plan:
    config: VocabXConfig
    recipe: FinetuneConfig
    n_samples: int
    max_new_tokens: int
    n_attempts: int
    judging: Judging
    backend: str | None = None
    """What the teacher answers on. By default vLLM, if it is installed."""


def whole_teacher(name: str, output: Path) -> str:
    """The model's own name; or if it is an adapter, that of a merged copy with its base's licence."""
    if not has_adapter(Path(name)) or has_weights(Path(name)):
        return name
    from peft import AutoPeftModelForCausalLM

    config = repo_config(name, "adapter_config.json")
    base, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    check_not_base(output, base)
    merged = work_folder(output) / Path(name).resolve().name
    with stage("Merging the adapter"), reading(base, revision), replacing(merged) as draft:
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
        tokenizer: FastTokenizer,
        learn: Callable[[VocabXConfig, Any], Vocabulary],
        plan: Plan,
        output: Path,
    ) -> None:
        self._teacher, self._tokenizer, self._learn, self._plan = teacher, tokenizer, learn, plan
        self._output, self._work = output, work_folder(output)
        self._identity = _identity_of(teacher) + str(tokenizer.chat_template)
        file = self._work / "teacher_answers.jsonl"
        self._answerer = Answerer(
            teacher, self._identity, tokenizer, file, plan.max_new_tokens, plan.config.seed, plan.backend
        )

    def run(self, examples: Sequence[Example], eval_examples: Sequence[Example] | None) -> tuple[Report, Path]:
        """The report and the folder of the first attempt that passes, or else of the best."""
        training, validation = self._data(examples, eval_examples)
        plan, best, earlier = self._plan, None, None
        n_attempts = 1 if plan.config.vocabulary else plan.n_attempts
        for number in range(1, n_attempts + 1):
            config = plan.config
            if number > 1:
                config = replace(config, min_examples=config.rules.min_examples * _STEP ** (number - 1))
            vocabulary = self._learn(config, training)
            if vocabulary.report.fingerprint == earlier:
                continue
            earlier = vocabulary.report.fingerprint

            folder = self._trained(vocabulary, training)
            theirs = self._answers(self._teacher, "teacher", validation.turns)
            ours = self._answers(str(folder), folder.name, validation.turns)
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

    def _data(self, examples: Sequence[Example], given: Sequence[Example] | None) -> tuple[list[Example], HeldOut]:
        everything = (*examples, *(given or ()))
        if any(isinstance(example, PlainText) for example in everything):
            raise VocabXError("Plain text has no prompt for the teacher to answer. Give chats, or a `prompt` column.")
        if any(example.pictures for example in everything):
            raise VocabXError("The data holds images, which a teacher is not shown. Train with `vocabx adapt`.")
        renderer, taught = Renderer(self._tokenizer), SeenPrompts.load(self._teacher)
        examples, validation = self._split(examples, given, taught)

        questions = _distinct(examples)
        asked = [(example, 0) for example in _distinct([each for each in examples if each.awaits_answer])]
        asked += [(example, draw) for draw in range(1, self._plan.n_samples + 1) for example in questions]
        training = [example for example in examples if example.has_answer]
        training += self._answerer.answered([example for example, _ in asked], [draw for _, draw in asked])

        labelled, description = [each for each in validation if not each.awaits_answer], "validation examples"
        if len(labelled) <= len(validation) / 2:
            # Against its own greedy answers the teacher would be perfect. A sample is as far from both models.
            questions = _distinct(validation)
            labelled = self._answerer.answered(questions, [1] * len(questions))
            description = "validation prompts, against answers sampled from the teacher"
        if not (training and labelled):
            raise VocabXError(
                "The teacher left no usable answer to train on, or none to judge on. Check that it was fine-tuned for "
                "these prompts and this template (--chat), and that --eval-data does not hold them all."
            )

        seen = SeenPrompts.of(training, renderer)
        if all(map(taught.has_prompt, labelled)):
            held_out = HeldOut.of(labelled, seen, renderer)
            return training, replace(held_out, description="examples that the teacher trained on", is_unseen=False)
        return training, replace(HeldOut.of(labelled, seen | taught, renderer), description=description)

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
        job = Job(self._teacher, training, self._plan.recipe, teacher_cache=self._work / "teacher_outputs")
        folder = self._work / f"attempt-{_digest(self._identity, vocabulary.report.fingerprint, job.recipe, training)}"
        if not has_weights(folder):
            with replacing(folder) as draft:
                adapt_model(job, lambda: vocabulary, draft)
        return folder

    def _answers(self, model: str, name: str, turns: Sequence[Example]) -> list[Answer]:
        cap = Cap(self._tokenizer, self._plan.max_new_tokens)
        file = self._work / f"validation-{_digest(name, self._identity, cap.n_tokens, turns)}.json"
        if not file.exists():
            atomic_write(file, json.dumps(list(map(asdict, answers_of(model, turns, cap)))))
        return [Answer(**stored) for stored in json.loads(file.read_text())]

    def _install(self, folder: Path) -> tuple[Report, Path]:
        """The attempts' weights then go. The teacher's answers and outputs stay, for another run."""
        report, place = stored_report(str(folder)), self._output
        assert report
        if would_displace_better(report, self._output):
            place = set_beside(folder, self._output, "worse")
        else:
            with replacing(self._output) as draft:
                shutil.copytree(folder, draft, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)
                write_report(report, draft)  # Into the output's own README.md, if it has one.
        for path in self._work.glob("attempt-*"):
            shutil.rmtree(path)
        return report, place


def _identity_of(model: str) -> str:
    """It changes with the weights: a folder's digest, or a Hub repo's commit."""
    if Path(model).is_dir() and has_weights(Path(model)):
        return digest_of_folder(Path(model))
    if Path(model).is_dir():
        return str([(path.name, path.stat().st_mtime_ns) for path in sorted(Path(model).iterdir())])
    config = repo_file(model, "config.json")
    return config.parent.name if config else model


def _question(example: Example) -> str:
    return str(example.unanswered().to_row())


def _distinct(examples: Sequence[Example]) -> list[Example]:
    return list({_question(example): example for example in examples}.values())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _rank(result: sections.Evaluation) -> tuple[bool, bool, float]:
    worst = min(each["difference"] for each in result["metrics"])
    return result["verdict"] in PASSING, result["verdict"] != "worse", worst
