"""Swap the vocabulary in an SFTTrainer's arguments, before the trainer tokenizes anything."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from vocabx_hf.corpus.examples import Example
from vocabx_hf.corpus.rendering.render import Renderer, image_tokens_per_example
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, FastTokenizer, Model, Processor
from vocabx_hf.model.ids import Translator, apply_edits
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import (
    check_remappable,
    embedding_parameters,
    new_ids,
    resize_and_remap_embeddings,
    swap_metadata,
    unwrapped,
)
from vocabx_hf.options import VocabXConfig
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.adapted import replace_in_place
from vocabx_hf.tokenizer.earlier import growth_obstacle
from vocabx_hf.tokenizer.loading import reading, report_of, stored_report, tokenizer_of
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, is_adapted
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training import checks, loading
from vocabx_hf.training.collators import Marker, find_markers, update_markers
from vocabx_hf.training.data_checks import check_examples, warn_of_unlabelled
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.examples import (
    check_untokenized,
    evaluation_examples,
    n_examples_to_answer,
    sampled_examples,
    scored_examples,
    training_examples,
)
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.processes import run_on_main, say
from vocabx_hf.training.stages.plan import N_SAMPLED, Learn, Plan, for_given_answers, read_prompts, takes_two_stages
from vocabx_hf.vocabulary.drift import measure_drift
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.trainer import learn_vocabulary

_EXAMPLES_WITH_MARKERS = 20
_MAY_HOLD_IDS = ("compute_metrics", "preprocess_logits_for_metrics", "compute_loss_func")


@dataclass
class BeforeSwap:
    """What it takes to make the swap again with a checkpoint's vocabulary. It is let go when training starts."""

    tokenizer: FastTokenizer
    embeddings: list[Any]
    inputs: TrainerInputs
    markers: list[Marker]
    prepared: Any = None
    """The training data as the trainer tokenized it."""


@dataclass
class Swap:
    """A trainer's vocabulary, and what goes with it."""

    tokenizer: FastTokenizer
    report: Report | None
    before: BeforeSwap | None = None
    access: dict[str, Any] = field(default_factory=dict)
    """The revision and the token for the base's repo."""
    request: lora.EmbeddingRequest = field(default_factory=lora.EmbeddingRequest)
    plan: Plan | None = None
    """For a run in two stages. The vocabulary is then the base's, until `train` swaps it."""
    disabled_steps: Sequence[str] = ()
    probed: Sequence[Example] = ()
    """Training examples, on the first of which the new embeddings' rate is measured."""
    scored: Sequence[Example] = ()
    """The evaluation examples that the trained model is scored on."""
    seen: SeenPrompts = field(default_factory=SeenPrompts)
    """The prompts that the model has been trained on, as far as they are known."""


@dataclass(frozen=True)
class Settings:
    """What the callback is given."""

    config: VocabXConfig
    example: str | None = None
    teacher: Any = None
    teacher_cache: Any = None
    prompts: Any = None

    @classmethod
    def of(
        cls,
        config: Any = None,
        example: str | None = None,
        teacher: Any = None,
        teacher_cache: Any = None,
        prompts: Any = None,
        **options: Any,
    ) -> Settings:
        config = VocabXConfig.resolve(config, options)
        if teacher is None and teacher_cache is not None:
            raise VocabXError("teacher_cache= holds a teacher's answers. Pass teacher= too.")
        if not isinstance(teacher, (type(None), str, os.PathLike, torch.nn.Module)):
            raise VocabXError(f"teacher is a {type(teacher).__name__}. Pass a model, or its folder or Hub id.")
        if teacher is not None and (config.own_answers is False or config.method == CONTROL):
            raise VocabXError("With own_answers=False or method='none', the teacher would go unused. Leave it out.")
        return cls(config if teacher is None else config.for_a_teacher(), example, teacher, teacher_cache, prompts)


def make_trainer(
    make: Callable[[TrainerInputs], AnyTrainer], inputs: TrainerInputs, settings: Settings
) -> tuple[Any, Swap]:
    """Change `inputs`, and the script's own objects in them, and then `make` the trainer from them."""
    if inputs.model is None or inputs.train_dataset is None:
        raise VocabXError("The vocabulary is learnt as the trainer is made, so pass it model= and train_dataset=.")
    args = loading.ensure_config(inputs)
    model_config = loading.config_of(inputs.model, args)
    check_untokenized(inputs)
    checks.check_output(args, loading.name_of(inputs.model))
    access = loading.hub_access(inputs)

    with reading(loading.name_of(inputs.model), **access):
        processor = loading.ensure_processor(inputs)
    tokenizer = getattr(processor, "tokenizer", processor)
    checks.check_same_vocabulary(model_config, tokenizer)
    # A control trains on as it is, unless it is to be converted.
    adapted = bool(swap_metadata(model_config)) if settings.teacher is None else is_adapted(tokenizer)
    check_examples(inputs)
    model = loading.ensure_model(inputs)
    check_mergeable(model)
    checks.check_optimizer(inputs)
    request = lora.request_of_wrapped(model) if model is not unwrapped(model) else lora.EmbeddingRequest()
    if inputs.peft_config is not None:
        inputs.peft_config, request = lora.split_config(inputs.peft_config, model, tokenizer)
    sample = sampled_examples(inputs, N_SAMPLED)
    with reading(loading.name_of(model), **access):
        if adapted and not _can_grow(model, tokenizer, settings.config):
            swap = keep_vocabulary(model, tokenizer, settings.config)
            _measure_on_new_data(inputs, swap)
        else:
            swap = _swap(inputs, tokenizer, settings, request, sample)
    swap.access, swap.request, swap.probed = access, request, sample
    swap.disabled_steps = settings.config.disabled_steps
    renderer = Renderer(tokenizer_of(processor))
    seen = run_on_main(lambda: SeenPrompts.of(training_examples(inputs), renderer))
    swap.seen = seen | SeenPrompts.load(loading.name_of(model))
    swap.scored = [example for example in scored_examples(inputs) if not swap.seen.has_prompt(example)]

    template_path, init_keywords = args.chat_template_path, args.model_init_kwargs
    args.model_init_kwargs = None  # The model is loaded already.
    if swap.before:
        args.chat_template_path = None  # The swap applied it.
    try:
        trainer = make(inputs)
    finally:
        args.chat_template_path, args.model_init_kwargs = template_path, init_keywords
    warn_of_unlabelled(trainer, inputs)
    if swap.before:
        swap.before.prepared = trainer.train_dataset
    return trainer, swap


def install_vocabulary(
    model: Model, processor: Processor, base: FastTokenizer, new: FastTokenizer, collator: Any = None
) -> None:
    """The swap itself, on every route: the model, which has `base`'s vocabulary, and all that holds ids get `new`'s.

    `processor` is the tokenizer or the processor that goes with the model. It is changed in place.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    translator = Translator(tokenizer.backend_tokenizer, new.backend_tokenizer)
    holders = [collator] if processor is tokenizer else [collator, processor]
    edits = [edit for holder in holders for edit in translator.edits(holder)]
    resize_and_remap_embeddings(model, base, new)
    # With cpu_ram_efficient_loading, only the first process has real weights to take digests of.
    config = unwrapped(model).config
    setattr(config, MANIFEST_KEY, run_on_main(lambda: swap_metadata(config)))
    apply_edits(edits)
    replace_in_place(tokenizer, new)
    collators_own = getattr(collator, "tokenizer", None)
    if hasattr(collators_own, "backend_tokenizer"):
        replace_in_place(collators_own, new)


def swap_in_trainer(trainer: AnyTrainer, swap: Swap, base: FastTokenizer, new: Vocabulary) -> None:
    """The swap, in a trainer whose model has `base`'s vocabulary. Its data must be tokenized again."""
    for name in ("eos_token", "pad_token"):  # The trainer may have set these.
        setattr(new.tokenizer, name, getattr(swap.tokenizer, name))
    install_vocabulary(trainer.model, trainer.processing_class, base, new.tokenizer, trainer.data_collator)
    update_markers(swap.before.markers if swap.before else (), swap.tokenizer)
    swap.report = new.report


def announce(report: Report, *notes: str) -> None:
    for message in (str(report), *report.warnings, *notes):
        say(message)


def _can_grow(model: Model, tokenizer: FastTokenizer, config: VocabXConfig) -> bool:
    """Whether a model that has been swapped already is to get tokens for this data."""
    is_wanted = config.method == "vocabx" and not config.vocabulary and "growth" not in config.disabled_steps
    # A folder that was swapped and not trained has its vocabulary for this very run.
    if not (is_wanted and is_adapted(tokenizer)) or new_ids(model):
        return False
    obstacle = growth_obstacle(tokenizer, report_of(tokenizer))
    try:
        check_remappable(unwrapped(model), tokenizer.backend_tokenizer)
    except VocabXError:
        obstacle = "its embeddings are sharded, quantised or wrapped. `vocabx adapt --epochs 0` adds tokens beforehand"
    if obstacle:
        say(f"the vocabulary cannot grow, since {obstacle}.")
    return not obstacle


def keep_vocabulary(model: Model, tokenizer: FastTokenizer, config: VocabXConfig) -> Swap:
    """Go on with the vocabulary that an adapted model has."""
    name = loading.name_of(model)
    if config.method == CONTROL and is_adapted(tokenizer):
        raise VocabXError(
            f"method='none' trains a control, but {name or 'this model'} is adapted already, so the control would "
            "have the new vocabulary too. Train the control from the base model."
        )
    given = [option.name for option in fields(config) if getattr(config, option.name) != option.default]
    ignored = [name for name in given if name != "disabled_steps"]
    kept = "is adapted" if is_adapted(tokenizer) else "is a control, with its base's vocabulary"
    unused = f" These options are ignored: {', '.join(ignored)}." if ignored else ""
    say(f"the model {kept} already, so the swap is skipped.{unused}")
    report = report_of(tokenizer) or stored_report(name)
    replace_in_place(tokenizer, tokenizer)
    tokenizer.vocabx_report = report
    return Swap(tokenizer, report, disabled_steps=config.disabled_steps)


def _measure_on_new_data(inputs: TrainerInputs, swap: Swap) -> None:
    report, examples = swap.report, inputs.train_dataset
    if report is None or report.options["method"] == CONTROL:
        return
    if new_ids(inputs.model) and isinstance(examples, Sized) and len(examples) == report.data["rows"]:
        return  # The first training of a swapped folder, on the data that it was swapped for.

    def measure() -> tuple[Report, list[str]]:
        return report, measure_drift(report, swap.tokenizer, training_examples(inputs))

    swap.report, quoting = run_on_main(measure)
    swap.tokenizer.vocabx_report = swap.report
    swap.report.forget_measurements()
    announce(swap.report, *quoting)


def _swap(
    inputs: TrainerInputs,
    tokenizer: FastTokenizer,
    settings: Settings,
    request: lora.EmbeddingRequest,
    sample: Sequence[Example],
) -> Swap:
    args, model, collator = inputs.args, inputs.model, inputs.data_collator
    added = loading.apply_chat_template_path(inputs)
    request.tokens = {path: [*request.tokens.get(path, ()), *added] for path in lora.embedding_modules(model)}
    loading.unpartition_embeddings(model)
    check_remappable(unwrapped(model), tokenizer.backend_tokenizer)
    markers = []
    if collator is not None:
        documents = map(
            Renderer(tokenizer_of(inputs.processing_class)).render,
            islice(training_examples(inputs), _EXAMPLES_WITH_MARKERS),
        )
        markers = find_markers(collator, tokenizer, [document.text for document in documents])
    base = _base_model(inputs, tokenizer, request)
    learn = partial(_learn, inputs, base, settings.example, sorted({marker.text for marker in markers}))
    plan = _plan(inputs, settings, base, learn, sample)
    config = settings.config.for_a_control() if plan else for_given_answers(settings.config, sample, base)
    new = run_on_main(lambda: learn(config, training_examples(inputs), evaluation_examples(inputs)))

    embeddings = [matrix.data.cpu() for matrix in embedding_parameters(model)]
    before = BeforeSwap(copy.copy(tokenizer), embeddings, inputs, markers)
    install_vocabulary(model, inputs.processing_class, tokenizer, new.tokenizer, collator)
    update_markers(markers, tokenizer)

    if plan:
        say("the vocabulary is swapped during train(), so the token ids will change then.")
        return Swap(tokenizer, new.report, before, plan=plan)
    announce(new.report)
    if args.packing:
        say("with packing, fewer tokens make fewer steps in an epoch. Check warmup_steps, max_steps and save_steps.")
    for name in _MAY_HOLD_IDS:
        if inputs.others.get(name) is not None:
            say(f"token ids have changed. If {name} holds any that were taken from the tokenizer, take them again now.")
    return Swap(tokenizer, new.report, before)


def _plan(
    inputs: TrainerInputs, settings: Settings, base: BaseModel, learn: Learn, sample: Sequence[Example]
) -> Plan | None:
    """None for a run in one stage."""
    config = settings.config
    Learner(base, config)  # A bad option fails now.
    is_stream = not isinstance(inputs.train_dataset, Sized)
    obstacle = "the data is a stream" if is_stream and settings.teacher is None else ""
    has_prompts = settings.prompts is not None
    if not (settings.teacher is not None or takes_two_stages(sample, base, config, has_prompts, obstacle)):
        return None
    return Plan(
        config,
        learn,
        base,
        sampled_examples(inputs, n_examples_to_answer(inputs)),
        Path(inputs.args.output_dir),
        evaluation_examples(inputs) or (),
        read_prompts(settings.prompts, like=sample),
        teacher=settings.teacher,
        cache=settings.teacher_cache and Path(settings.teacher_cache),
    )


def _base_model(inputs: TrainerInputs, tokenizer: FastTokenizer, request: lora.EmbeddingRequest) -> BaseModel:
    """With a copy of the tokenizer, which the swap will change in place."""
    args, model = inputs.args, unwrapped(inputs.model)
    named = [
        tokenizer.convert_tokens_to_ids(token) for token in (args.eos_token, getattr(args, "pad_token", None)) if token
    ]
    named += [tokenizer.convert_tokens_to_ids(token) for tokens in request.tokens.values() for token in tokens]
    model_config = {**model.config.to_dict(), "generation": model.generation_config.to_dict(), "named_token_id": named}
    template = getattr(inputs.processing_class, "chat_template", None)
    template = None if template == tokenizer.chat_template else template
    return BaseModel.to_train(copy.copy(tokenizer), template, model_config)


def _learn(
    inputs: TrainerInputs,
    base: BaseModel,
    shown_text: str | None,
    markers: Sequence[str],
    config: VocabXConfig,
    examples: Iterable[Example],
    measured: Iterable[Example] | None,
) -> Vocabulary:
    n_image_tokens = image_tokens_per_example(inputs.processing_class, training_examples(inputs))
    learner = Learner(base, config)
    return learn_vocabulary(learner, examples, measured, shown_text, markers=markers, n_image_tokens=n_image_tokens)
