"""`vocabx distill`: convert a fine-tuned model, trying smaller vocabularies until one is as good as the teacher.

All that takes long is kept beside the output folder as it is done, so a run that was stopped goes on from there.
"""

from __future__ import annotations

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from vocabx_hf.corpus.examples import PlainText
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import has_adapter, has_weights, work_folder
from vocabx_hf.folders.writing import atomic_folder, check_not_base, set_beside
from vocabx_hf.model.loading import load_model
from vocabx_hf.options import FinetuneConfig, VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report import PASSING, Report, change, sections
from vocabx_hf.tokenizer.loading import (
    context_of,
    load_processor,
    load_tokenizer,
    reading,
    repo_config,
    repo_file,
    stored_report,
)
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.recipes.adapt import (
    Job,
    adapt_model,
    checkpoint_folder,
    digest_of,
    processor_for,
    would_displace_better,
)
from vocabx_hf.training.stages.answerer import Answerer, identity_of
from vocabx_hf.training.stages.conversion import Conversion
from vocabx_hf.training.stages.engines import Engines
from vocabx_hf.training.stages.plan import Plan
from vocabx_hf.training.stages.running import SECOND_STAGE_RATE

# Each further attempt asks a token to occur in this many times as many examples.
_STEP = 4


def whole_teacher(name: str, output: Path, has_images: bool) -> str:
    """The model's own name; or if it is an adapter, that of a merged copy with its base's licence."""
    if not has_adapter(Path(name)) or has_weights(Path(name)):
        return name
    from peft import AutoPeftModelForCausalLM, PeftModel

    config = repo_config(name, "adapter_config.json")
    base, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    check_not_base(output, base)
    merged = work_folder(output) / Path(name).resolve().name
    with stage("Merging the adapter"), reading(base, revision), atomic_folder(merged) as draft:
        if has_images:
            model = PeftModel.from_pretrained(load_model(base, "auto", revision=revision), name)
            load_processor(base, revision=revision).save_pretrained(draft)
        else:
            model = AutoPeftModelForCausalLM.from_pretrained(name, dtype="auto")
        model.merge_and_unload().save_pretrained(draft)
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        (load_tokenizer(name) if has_tokenizer else load_tokenizer(base, revision=revision)).save_pretrained(draft)
        (SeenPrompts.load(name) | SeenPrompts.load(base)).save(draft)
        copy_licences(base, draft, draft)
        card = repo_file(base, "README.md")
        if card:
            shutil.copyfile(card, draft / "README.md")
    return str(merged)


def distill_model(plan: Plan, recipe: FinetuneConfig, n_attempts: int, backend: str | None) -> tuple[Report, Path]:
    """The report and the folder of the first attempt that passes, or else of the best."""
    identity, work = identity_of(plan.teacher), work_folder(plan.output)
    conversion = _converted(plan, identity, backend)
    recipe = replace(recipe, rate_factor=SECOND_STAGE_RATE)
    job = Job(plan.teacher, conversion.own.training_examples, recipe, disabled_steps=plan.config.disabled_steps)

    ranks = {}
    for number, config in enumerate(_attempts(conversion.config, n_attempts), start=1):
        vocabulary = plan.learn(config, conversion.own.examples, conversion.measured or None)
        folder = work / f"attempt-{digest_of(identity, vocabulary.report.fingerprint, job)}"
        if folder in ranks:
            continue
        _train(job, vocabulary, folder, plan.output)
        student = Answerer(Engines(str(folder), processor_for(str(folder), job.examples)), folder.name, work)
        result = conversion.judge(student.answers_to_judge, folder)
        assert result
        warn(
            f"attempt {number} of {n_attempts}, with {len(vocabulary.report.new_tokens):,} new tokens, is "
            f"{result['verdict']}. Generated tokens: {change(result['generated_tokens'])}. {result['reason']}"
        )
        ranks[folder] = _rank(result)
        if result["verdict"] in PASSING:
            break
    return _install(max(ranks, key=ranks.__getitem__), plan.output)


def _converted(plan: Plan, identity: str, backend: str | None) -> Conversion:
    everything = [*plan.examples, *plan.prompts, *plan.evaluation]
    if any(isinstance(example, PlainText) for example in everything):
        raise VocabXError("Plain text has no prompt for the teacher to answer. Give chats, or a `prompt` column.")
    has_images = any(example.images for example in everything)
    processor = load_processor(plan.teacher) if has_images else plan.base.tokenizer
    answerer = Answerer(Engines(plan.teacher, processor, backend=backend), identity, work_folder(plan.output))
    conversion = Conversion(plan, answerer, SeenPrompts.load(plan.teacher), context_of(plan.teacher) or sys.maxsize)
    if not (conversion.own.training_examples and conversion.held_out):
        raise VocabXError(
            "The teacher left no usable answer to train on, or none to judge on. Check that there are several prompts, "
            "that it was fine-tuned for them and this template (--chat), and that --eval-data does not hold them all."
        )
    return conversion


def _attempts(config: VocabXConfig, n_attempts: int) -> list[VocabXConfig]:
    least = config.resolved_preset.min_examples
    return [config, *(replace(config, min_examples=least * _STEP**number) for number in range(1, n_attempts))]


def _train(job: Job, vocabulary: Vocabulary, folder: Path, output: Path) -> None:
    if not has_weights(folder):
        with checkpoint_folder(output, folder.name) as checkpoints, atomic_folder(folder) as draft:
            adapt_model(replace(job, checkpoints=checkpoints), lambda: vocabulary, draft)


def _install(folder: Path, output: Path) -> tuple[Report, Path]:
    """The attempts' weights then go. The teacher's answers stay, for another run."""
    report, place = stored_report(str(folder)), output
    assert report
    if would_displace_better(report, output):
        place = set_beside(folder, output, "worse")
    else:
        with atomic_folder(output) as draft:
            shutil.copytree(folder, draft, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)
            write_report(report, draft)  # Into the output's own README.md, if it has one.
    for path in work_folder(output).glob("attempt-*"):
        shutil.rmtree(path)
    return report, place


def _rank(result: sections.Evaluation) -> tuple[bool, bool, float]:
    worst = min(each["difference"] for each in result["metrics"])
    return result["verdict"] in PASSING, result["verdict"] != "worse", worst
