"""`vocabx distill`: convert a fine-tuned model, trying smaller vocabularies until one is as good as the teacher.

All that takes long is kept under the output folder as it is done, so a run that was stopped goes on from there.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples.shapes import Example, awaits_answer, has_answer, question_of
from vocabx_hf.corpus.split import set_aside
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import WORK_FOLDER, atomic_write, has_adapter, has_weights, replacing
from vocabx_hf.measure.evaluation import answered, answers_of, compare
from vocabx_hf.measure.metrics import Metric
from vocabx_hf.measure.scoring import Answer
from vocabx_hf.options import DEFAULT_MARGIN, FinetuneConfig, VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.report import PASSING, Report, change, sections
from vocabx_hf.report.digests import digest_of_folder
from vocabx_hf.tokenizer.loading import load_tokenizer, stored_report
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.distillation.answers import Answerer
from vocabx_hf.training.recipes.adapt import adapt_model

# Each further attempt asks a token to occur in this many times as many examples.
_STEP = 4


@dataclass(frozen=True)
class Plan:
    config: VocabXConfig
    recipe: FinetuneConfig
    n_samples: int
    max_new_tokens: int
    margin: float | None
    """Without one there is a single attempt."""
    n_attempts: int
    metrics: dict[str, Metric] | None
    quote_examples: bool


def whole_teacher(name: str, output: Path) -> str:
    """The model's own name; or if it is an adapter, that of a merged copy."""
    if not has_adapter(Path(name)) or has_weights(Path(name)):
        return name
    from peft import AutoPeftModelForCausalLM

    with stage("Merging the adapter"), replacing(merged := output / WORK_FOLDER / Path(name).resolve().name) as draft:
        model = AutoPeftModelForCausalLM.from_pretrained(name, dtype="auto").merge_and_unload()
        model.save_pretrained(draft)
        load_tokenizer(name if Path(name, "tokenizer_config.json").exists() else model.name_or_path).save_pretrained(
            draft
        )
    return str(merged)


class Search:
    def __init__(
        self, teacher: str, tokenizer: Any, learn: Callable[[VocabXConfig, Any], Vocabulary], plan: Plan, output: Path
    ) -> None:
        self._teacher, self._tokenizer, self._learn, self._plan = teacher, tokenizer, learn, plan
        self._output, self._work = output, output / WORK_FOLDER
        self._identity = digest_of_folder(Path(teacher)) if has_weights(Path(teacher)) else teacher
        self._identity += str(tokenizer.chat_template)
        file = self._work / "teacher_answers.jsonl"
        self._answerer = Answerer(teacher, self._identity, tokenizer, file, plan.max_new_tokens, plan.config.seed)

    def run(self, examples: Sequence[Example], eval_examples: Sequence[Example] | None) -> Report:
        """Leave the first attempt that passes in the output folder, or else the best. Returns its report."""
        training, validation, data = self._data(examples, eval_examples)
        plan, best, earlier = self._plan, None, None
        n_attempts = 1 if plan.margin is None or plan.config.vocabulary else plan.n_attempts
        for number in range(1, n_attempts + 1):
            config = plan.config
            if number > 1:
                config = replace(config, min_examples=config.rules.min_documents * _STEP ** (number - 1))
            vocabulary = self._learn(config, training)
            if vocabulary.report.fingerprint == earlier:
                continue
            earlier, folder = vocabulary.report.fingerprint, self._trained(vocabulary, training)
            theirs, ours = (
                self._answers(*pair, validation) for pair in ((self._teacher, self._work), (str(folder), folder))
            )
            margin = DEFAULT_MARGIN if plan.margin is None else plan.margin
            result = compare(
                str(folder), validation, theirs, ours, plan.metrics, margin, plan.quote_examples, data=data
            )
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

    def _data(
        self, examples: Sequence[Example], validation: Sequence[Example] | None
    ) -> tuple[list[Example], list[Example], str]:
        """The training examples, the validation examples, and what the latter are."""
        if any("text" in example for example in (*examples, *(validation or ()))):
            raise VocabXError("Plain text has no prompt for the teacher to answer. Give chats, or a `prompt` column.")
        if validation is None:
            examples, validation = set_aside(examples, question_of, self._plan.config.seed)
        else:
            held_out = {str(question_of(example)) for example in validation}
            examples = [example for example in examples if str(question_of(example)) not in held_out]
        questions = _distinct(examples)
        asked = [(example, 0) for example in _distinct(list(filter(awaits_answer, examples)))]
        asked += [(example, draw) for draw in range(1, self._plan.n_samples + 1) for example in questions]
        training = [
            *filter(has_answer, examples),
            *self._answerer.answered([e for e, _ in asked], [d for _, d in asked]),
        ]

        labelled, data = [example for example in validation if not awaits_answer(example)], "validation examples"
        if len(labelled) <= len(validation) / 2:
            # Against its own greedy answers the teacher would be perfect. A sample is as far from both models.
            questions = _distinct(validation)
            labelled = self._answerer.answered(questions, [1] * len(questions))
            data = "validation prompts, against answers sampled from the teacher"
        if not (training and labelled):
            raise VocabXError(
                "The teacher left no usable answer to train on, or none to judge on. Check that it was fine-tuned for "
                "these prompts and this template (--chat), and that --eval-data does not hold them all."
            )
        return training, answered(labelled), data

    def _trained(self, vocabulary: Vocabulary, training: Sequence[Example]) -> Path:
        recipe = self._plan.recipe
        folder = self._work / f"attempt-{_digest(self._identity, vocabulary.report.fingerprint, recipe, training)}"
        if not has_weights(folder) or not (folder / "config.json").exists():
            with replacing(folder) as draft:
                cache = self._work / "teacher_outputs"
                adapt_model(
                    self._teacher, lambda: (self._tokenizer, vocabulary), training, None, recipe, draft, False, cache
                )
        return folder

    def _answers(self, name: str, kept_in: Path, examples: Sequence[Example]) -> list[Answer]:
        limit = self._plan.max_new_tokens
        file = kept_in / f"validation-{_digest(self._identity, limit, examples)}.json"
        if not file.exists():
            atomic_write(file, json.dumps(list(map(asdict, answers_of(name, examples, limit)))))
        return [Answer(**stored) for stored in json.loads(file.read_text())]

    def _install(self, folder: Path) -> Report:
        """The attempts' weights then go. The teacher's answers and outputs stay, for another run."""
        with replacing(self._output) as draft:
            shutil.copytree(folder, draft, ignore=shutil.ignore_patterns("validation-*"), dirs_exist_ok=True)
        for path in self._work.glob("attempt-*"):
            shutil.rmtree(path)
        report = stored_report(str(self._output))
        assert report
        return report


def _distinct(examples: Sequence[Example]) -> list[Example]:
    return list({str(question_of(example)): example for example in examples}.values())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _rank(result: sections.Evaluation) -> tuple[bool, float]:
    return result["verdict"] in PASSING, min(each["difference"] for each in result["metrics"])
