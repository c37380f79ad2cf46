"""`VocabXCallback`, the one line that a TRL script adds, and the same work as a subclass and as a function.

A callback sees the trainer only after the data has been tokenized, which is too late to change the vocabulary.
So making one wraps `SFTTrainer.__init__`, once, and `Trainer.__init__` to meet the other trainers, which it takes on
with a model that is adapted already. The wrappers leave trainers without the callback alone.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import trl
from transformers import Trainer, TrainerCallback
from trl import SFTTrainer

from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, Model
from vocabx_hf.model.remap import swap_metadata, unwrapped
from vocabx_hf.options import VocabXConfig
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.loading import reading
from vocabx_hf.training import checks, loading
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.swap import Settings, Swap, keep_vocabulary, make_trainer
from vocabx_hf.training.trainer import add_mixin, attach

Options = VocabXConfig | Mapping[str, Any] | None


class VocabXCallback(TrainerCallback):
    """Learns a vocabulary from the trainer's examples, swaps it in, and leaves the trained model in `output_dir`.

    Where the answers hold prose, it fine-tunes as usual first, and then trains the new vocabulary on that model's
    own answers. The first stage is kept beside `output_dir`, as the control.

    Args:
        config: The options. Keywords such as `vocab_size=` are laid over it.
        example: A text for the report to show, split both ways.
        teacher: A model that is fine-tuned already, or its folder or Hub id. It stands in for the first stage: the
            script trains on its answers. The default preset is then "distill".
        teacher_cache: A folder for the teacher's answers, which later runs read. By default it is beside the output.
        prompts: More prompts for the model to answer itself, such as logs: a list, a data set or a file's name.

    Example:
        SFTTrainer(model=model, train_dataset=examples, callbacks=[VocabXCallback()]).train()
    """

    def __init__(
        self,
        config: VocabXConfig | None = None,
        *,
        example: str | None = None,
        teacher: Any = None,
        teacher_cache: str | os.PathLike[str] | None = None,
        prompts: Any = None,
        **options: Any,
    ) -> None:
        self._settings = Settings.of(config, example, teacher, teacher_cache, prompts, **options)
        self._swap: Swap | None = None
        self._swapped: WeakSet[Any] = WeakSet()
        self._trainers: WeakSet[Any] = WeakSet()
        # Looked up now, since importing Unsloth replaces it.
        routes = ((trl.SFTTrainer, VocabXCallback._initialise), (Trainer, VocabXCallback._initialise_other))
        for kind, initialise in routes:
            if not hasattr(kind.__init__, "wraps_for_vocabx"):
                kind.__init__ = _wrapped(kind.__init__, initialise)

    @property
    def report(self) -> Report | None:
        """The report of the latest trainer that was made with this callback."""
        return self._swap.report if self._swap else None

    def _initialise(self, trainer: AnyTrainer, init: Callable[..., None], inputs: TrainerInputs) -> None:
        """Swap the vocabulary in `SFTTrainer`'s `inputs`, then have `init` build `trainer` from them."""

        def make(swapped: TrainerInputs) -> AnyTrainer:
            self._swapped.add(unwrapped(swapped.model))
            self._trainers.add(trainer)
            add_mixin(trainer)
            init(trainer, **swapped.as_keywords())
            return trainer

        _, self._swap = make_trainer(make, inputs, self._settings)
        attach(trainer, self._swap)

    def _initialise_other(self, trainer: AnyTrainer, init: Callable[..., None], inputs: TrainerInputs) -> None:
        """`inputs` are those that reach `Trainer`, by when the data has been tokenized."""
        model, processor = inputs.model, inputs.processing_class
        if model is None or not swap_metadata(unwrapped(model).config):
            raise VocabXError(
                f"Only TRL's SFTTrainer can learn a vocabulary, and {type(trainer).__name__}'s model has none. Train "
                "with SFTTrainer and the callback first, or run `vocabx adapt`, and load the model from that folder."
            )
        if self._settings.teacher is not None:
            raise VocabXError(f"teacher= works with SFTTrainer, and not with {type(trainer).__name__}. Leave it out.")
        if processor is None or inputs.args is None:
            raise VocabXError("The callback exports the model with its tokenizer. Pass args= and processing_class=.")
        tokenizer = getattr(processor, "tokenizer", processor)
        name = loading.name_of(model)
        access = loading.hub_access(inputs)
        checks.check_same_vocabulary(unwrapped(model).config, tokenizer)
        checks.check_output(inputs.args, name)
        with reading(name, **access):
            self._swap = keep_vocabulary(model, tokenizer, self._settings.config)
        self._swap.seen = SeenPrompts.load(name)
        self._swap.access = access
        if model is not unwrapped(model):
            self._swap.request = lora.request_of_wrapped(model)
        self._swapped.add(unwrapped(model))
        add_mixin(trainer)
        init(trainer, **inputs.as_keywords())
        attach(trainer, self._swap)

    def on_init_end(self, args: Any, state: Any, control: Any, model: Model = None, **_: Any) -> None:
        if unwrapped(model) not in self._swapped:
            raise VocabXError(
                "VocabXCallback came too late to swap the vocabulary: the data is tokenized with the old one. Pass "
                "an instance, not the class, when making the trainer, and not through add_callback: "
                "SFTTrainer(..., callbacks=[VocabXCallback()])."
            )

    on_train_begin = on_init_end


_added: list[VocabXCallback] = []


@contextmanager
def added_to_trainers(callback: VocabXCallback) -> Iterator[None]:
    """Give the callback to each `SFTTrainer` that is made meanwhile, by a script that has no way to pass one."""
    _added.append(callback)
    try:
        yield
    finally:
        _added.pop()


def _wrapped(init: Callable[..., None], initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(trainer: AnyTrainer, *positional: Any, **keywords: Any) -> None:
        inputs = TrainerInputs.of_call(init, positional, keywords)
        if _added and isinstance(trainer, trl.SFTTrainer) and trainer not in _added[-1]._trainers:
            inputs.callbacks = [*(inputs.callbacks or ()), _added[-1]]
        ours = [callback for callback in inputs.callbacks or () if isinstance(callback, VocabXCallback)]
        if len(ours) > 1:
            raise VocabXError("The trainer has two VocabXCallbacks, and can have one vocabulary. Remove one.")
        if ours and trainer not in ours[0]._trainers:
            initialise(ours[0], trainer, init, inputs)
        else:
            init(trainer, *positional, **keywords)

    wrapper.wraps_for_vocabx = True  # type: ignore[attr-defined]
    return wrapper


class VocabXSFTTrainer(SFTTrainer):
    """An `SFTTrainer` that swaps the vocabulary first.

    Args:
        vocabx: A `VocabXConfig`, or a mapping of the keywords of `VocabXCallback`. The rest are `SFTTrainer`'s.

    Example:
        VocabXSFTTrainer(model=model, train_dataset=examples, vocabx={"vocab_size": 32_768}).train()
    """

    def __init__(self, *positional: Any, vocabx: Options = None, **keywords: Any) -> None:
        init = super().__init__

        def make(**swapped: Any) -> VocabXSFTTrainer:
            init(**swapped)
            return self

        _swap_and_make(make, TrainerInputs.of_call(SFTTrainer.__init__, positional, keywords), vocabx)


def make_sft_trainer(*positional: Any, vocabx: Options = None, **keywords: Any) -> SFTTrainer:
    """A stock `SFTTrainer`, made after the swap. It takes the arguments of `VocabXSFTTrainer`."""
    return _swap_and_make(SFTTrainer, TrainerInputs.of_call(SFTTrainer.__init__, positional, keywords), vocabx)


def _swap_and_make(make: Callable[..., Any], inputs: TrainerInputs, vocabx: Options) -> SFTTrainer:
    if any(isinstance(callback, VocabXCallback) for callback in inputs.callbacks or ()):
        raise VocabXError("This trainer swaps the vocabulary itself. Remove the VocabXCallback, or use SFTTrainer.")
    options: dict[str, Any] = {"config": vocabx} if isinstance(vocabx, VocabXConfig) else dict(vocabx or {})
    trainer, swap = make_trainer(lambda swapped: make(**swapped.as_keywords()), inputs, Settings.of(**options))
    attach(trainer, swap)
    return trainer
