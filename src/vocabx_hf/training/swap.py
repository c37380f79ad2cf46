"""Swap the vocabulary in an SFTTrainer's arguments, before the trainer tokenizes anything."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.model.ids import Edit, Translator, apply_edits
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
from vocabx_hf.tokenizer.loading import reading, stored_report
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, is_adapted
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training import checks, loading
from vocabx_hf.training.collators import Marker, find_markers, update_markers
from vocabx_hf.training.conversion import convert_examples, warn_of_unlabelled
from vocabx_hf.training.distillation.teacher import Teacher
from vocabx_hf.training.distributed.processes import from_first, say
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.examples import check_untokenized, evaluation_examples, training_examples
from vocabx_hf.vocabulary.drift import measure_drift
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.trainer import learn_vocabulary

_EXAMPLES_WITH_MARKERS = 20


@dataclass
class BeforeSwap:
    """What it takes to make the swap again with a checkpoint's vocabulary. It is let go when training starts."""

    tokenizer: Any
    embeddings: list[Any]
    arguments: Mapping[str, Any]
    markers: list[Marker]
    prepared: Any = None
    """The training data as the trainer tokenized it."""


@dataclass
class Swap:
    """A trainer's vocabulary."""

    tokenizer: Any
    report: Report | None
    before: BeforeSwap | None = None
    access: dict[str, Any] = field(default_factory=dict)
    """The revision and the token for the base's repo."""
    request: lora.EmbeddingRequest = field(default_factory=lora.EmbeddingRequest)
    teacher: Teacher | None = None


@dataclass(frozen=True)
class Settings:
    """What the callback is given."""

    config: VocabXConfig
    example: str | None = None
    teacher: Any = None
    teacher_cache: Any = None

    @classmethod
    def of(
        cls,
        config: Any = None,
        example: str | None = None,
        teacher: Any = None,
        teacher_cache: Any = None,
        **options: Any,
    ) -> Settings:
        config = VocabXConfig.resolve(config, options)
        if teacher is None and teacher_cache is not None:
            raise VocabXError("teacher_cache= holds a teacher's outputs. Pass teacher= too.")
        return cls(config if teacher is None else config.for_a_teacher(options), example, teacher, teacher_cache)


def make_trainer(make: Callable[..., Any], arguments: dict[str, Any], settings: Settings) -> tuple[Any, Swap]:
    """Change `arguments`, and the script's own objects in them, and then `make` the trainer from them."""
    if arguments.get("model") is None or arguments.get("train_dataset") is None:
        raise VocabXError("The vocabulary is learnt as the trainer is made, so pass it model= and train_dataset=.")
    args = loading.ensure_config(arguments)
    model_config = loading.config_of(arguments["model"], args)
    check_untokenized(arguments)
    checks.check_output(args, loading.name_of(arguments["model"]))
    access = loading.hub_access(arguments)

    with reading(loading.name_of(arguments["model"]), **access):
        processor = loading.ensure_processor(arguments, model_config)
    tokenizer = getattr(processor, "tokenizer", processor)
    checks.check_same_vocabulary(model_config, tokenizer)
    # A control trains on as it is, unless it is to be converted.
    adapted = bool(swap_metadata(model_config)) if settings.teacher is None else is_adapted(tokenizer)
    convert_examples(arguments)
    model = loading.ensure_model(arguments)
    check_mergeable(model)
    checks.check_optimizer(arguments)
    request = lora.request_of_wrapped(model) if model is not unwrapped(model) else lora.EmbeddingRequest()
    if arguments.get("peft_config") is not None:
        arguments["peft_config"], request = lora.split_config(arguments["peft_config"], model, tokenizer)
    teacher = None
    if settings.teacher is not None:
        teacher = Teacher(settings.teacher, settings.teacher_cache, model, tokenizer, args.device)
    elif settings.config.preset == "distill" and not adapted:
        say("preset='distill' admits tokens that only a teacher can teach well. Pass teacher=, or expect a loss.")
    with reading(loading.name_of(model), **access):
        if adapted:
            swap = keep_vocabulary(model, tokenizer, settings.config)
            _measure_on_new_data(arguments, swap)
        else:
            swap = _swap(arguments, tokenizer, settings.config, settings.example, request)
    swap.access, swap.request, swap.teacher = access, request, teacher

    template_path, init_keywords = args.chat_template_path, args.model_init_kwargs
    args.chat_template_path, args.model_init_kwargs = template_path if adapted else None, None
    try:
        trainer = make(**arguments)
    finally:
        args.chat_template_path, args.model_init_kwargs = template_path, init_keywords
    warn_of_unlabelled(trainer, arguments)
    if swap.before:
        swap.before.prepared = trainer.train_dataset
    return trainer, swap


def script_edits(translator: Translator, processor: Any, collator: Any) -> list[Edit]:
    """The changes to the ids that the script's collator and processor hold."""
    holders = [collator, processor] if hasattr(processor, "tokenizer") else [collator]
    return [edit for holder in holders for edit in translator.edits(holder)]


def replace_tokenizers(tokenizer: Any, collator: Any, new: Any) -> None:
    replace_in_place(tokenizer, new)
    if hasattr(collators_own := getattr(collator, "tokenizer", None), "backend_tokenizer"):
        replace_in_place(collators_own, new)


def keep_vocabulary(model: Any, tokenizer: Any, config: VocabXConfig) -> Swap:
    """Go on with the vocabulary that an adapted model has."""
    name = loading.name_of(model)
    if config.method == CONTROL and is_adapted(tokenizer):
        raise VocabXError(
            f"method='none' trains a control, but {name or 'this model'} is adapted already, so the control would "
            "have the new vocabulary too. Train the control from the base model."
        )
    ignored = [option.name for option in fields(config) if getattr(config, option.name) != option.default]
    kept = "is adapted" if is_adapted(tokenizer) else "is a control, with its base's vocabulary"
    unused = f" These options are ignored: {', '.join(ignored)}." if ignored else ""
    say(f"the model {kept} already, so the swap is skipped.{unused}")
    report = getattr(tokenizer, "vocabx_report", None) or stored_report(name)
    replace_in_place(tokenizer, tokenizer)
    tokenizer.vocabx_report = report
    return Swap(tokenizer, report)


def _measure_on_new_data(arguments: Mapping[str, Any], swap: Swap) -> None:
    report, examples = swap.report, arguments["train_dataset"]
    if report is None or report.options["method"] == CONTROL:
        return
    if new_ids(arguments["model"]) and isinstance(examples, Sized) and len(examples) == report.data["rows"]:
        return  # The first training of a swapped folder, on the data that it was swapped for.

    def measure() -> tuple[Report, list[str]]:
        return report, measure_drift(report, swap.tokenizer, training_examples(arguments))

    swap.report, quoting = from_first(measure)
    swap.tokenizer.vocabx_report = swap.report
    swap.report.forget_measurements()
    for message in (str(swap.report), *swap.report.warnings, *quoting):
        say(message)


def _swap(
    arguments: dict[str, Any], tokenizer: Any, config: VocabXConfig, example: str | None, request: lora.EmbeddingRequest
) -> Swap:
    args, model, collator = arguments["args"], arguments["model"], arguments.get("data_collator")
    added = loading.apply_chat_template_path(arguments)
    request.tokens = {path: [*request.tokens.get(path, ()), *added] for path in lora.embedding_modules(model)}
    loading.unpartition_embeddings(model)
    check_remappable(unwrapped(model), tokenizer.backend_tokenizer)
    markers = []
    if collator is not None:
        documents = map(Renderer(tokenizer).render, islice(training_examples(arguments), _EXAMPLES_WITH_MARKERS))
        markers = find_markers(collator, tokenizer, [document.text for document in documents])
    new = from_first(lambda: _learn(arguments, tokenizer, config, example, markers, request))

    embeddings = [matrix.data.cpu() for matrix in embedding_parameters(model)]
    before = BeforeSwap(copy.copy(tokenizer), embeddings, arguments, markers)
    translator = Translator(tokenizer.backend_tokenizer, new.tokenizer.backend_tokenizer)
    edits = script_edits(translator, arguments["processing_class"], collator)
    resize_and_remap_embeddings(model, tokenizer, new.tokenizer)
    # With cpu_ram_efficient_loading, only the first process has real weights to take digests of.
    ours = unwrapped(model).config
    setattr(ours, MANIFEST_KEY, from_first(lambda: swap_metadata(ours)))
    apply_edits(edits)
    replace_tokenizers(tokenizer, collator, new.tokenizer)
    update_markers(markers, tokenizer)

    for message in (str(new.report), *new.report.warnings):
        say(message)
    if args.packing:
        say("with packing, fewer tokens make fewer steps in an epoch. Check warmup_steps, max_steps and save_steps.")
    if unwrapped(model).config.model_type == "gpt_oss":
        say(
            "vLLM's chat endpoint tokenizes gpt-oss prompts with its own copy of the base's vocabulary, and would "
            "answer nonsense with this one. Apply the chat template yourself, and use its completions endpoint."
        )
    return Swap(tokenizer, new.report, before)


def _learn(
    arguments: dict[str, Any],
    tokenizer: Any,
    config: VocabXConfig,
    example: str | None,
    markers: list[Marker],
    request: lora.EmbeddingRequest,
) -> Vocabulary:
    args, model = arguments["args"], unwrapped(arguments["model"])
    named = [
        tokenizer.convert_tokens_to_ids(token) for token in (args.eos_token, getattr(args, "pad_token", None)) if token
    ]
    named += [tokenizer.convert_tokens_to_ids(token) for tokens in request.tokens.values() for token in tokens]
    model_config = {**model.config.to_dict(), "generation": model.generation_config.to_dict(), "named_token_id": named}
    template = getattr(arguments["processing_class"], "chat_template", None)
    template = None if template == tokenizer.chat_template else template
    learner = Learner(BaseModel.load(tokenizer, template, model_config), config)
    texts = sorted({marker.text for marker in markers})
    return learn_vocabulary(
        learner, training_examples(arguments), evaluation_examples(arguments), example, markers=texts
    )
