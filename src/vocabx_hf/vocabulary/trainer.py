"""`VocabXTokenizerTrainer`: examples in, tokenizer and report out."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from itertools import chain
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import Corpus, make_corpus
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.progress import stage, warn
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.adapted import wrap
from vocabx_hf.tokenizer.loading import repo_file
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, RESTING_KEY
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.vocabulary.assemble import make_manifest
from vocabx_hf.vocabulary.drift import real_base
from vocabx_hf.vocabulary.growth import complete_report, grown_manifest
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.reporting import Reporter, examples_to_measure
from vocabx_hf.vocabulary.token_counts import BaseEncoder


class VocabXTokenizerTrainer:
    """Learns a vocabulary from a task's examples, by what each token costs to serve.

    Args:
        base_tokenizer: A transformers tokenizer, a `tokenizers.Tokenizer`, or a model's name or folder. It is
            not changed.
        config: The options. Keywords such as `vocab_size=` are laid over it.
        chat_template: Renders chats in place of the tokenizer's own template.
        model_config: The model's config, for the tokens that it names and the cost of its head. By default it is
            read from beside the tokenizer.
        example: A text for the report to show, split both ways.

    Example:
        trainer = VocabXTokenizerTrainer("Qwen/Qwen3-0.6B", vocab_size=65_536)
        tokenizer = trainer.train_from_iterator(examples)
        print(trainer.report)
    """

    def __init__(
        self,
        base_tokenizer: Any,
        config: VocabXConfig | None = None,
        *,
        chat_template: str | None = None,
        model_config: Any = None,
        example: str | None = None,
        **options: Any,
    ) -> None:
        self.report: Report | None = None
        config = VocabXConfig.resolve(config, options)
        self._learner = Learner(BaseModel.load(base_tokenizer, chat_template, model_config), config)
        self._example = example
        self._returns_backend = isinstance(base_tokenizer, Tokenizer)

    def train_from_iterator(
        self, iterator: Iterable[Any], length: int | None = None, *, eval_data: Iterable[Any] | None = None
    ) -> Any:
        """Return the new tokenizer, of the same kind as the base, and fill `report`.

        Args:
            iterator: Strings, batches of strings, or examples in any of TRL's SFT formats. It is read once.
            length: The number of examples, for the progress bar.
            eval_data: The examples that the report is measured on. By default a few are kept from the learning.
        """
        vocabulary = learn_vocabulary(self._learner, iterator, eval_data, self._example, length)
        self.report = vocabulary.report
        return vocabulary.tokenizer.backend_tokenizer if self._returns_backend else vocabulary.tokenizer


def learn_vocabulary(
    learner: Learner,
    examples: Iterable[Any],
    eval_examples: Iterable[Any] | None = None,
    shown_text: str | None = None,
    length: int | None = None,
    markers: Sequence[str] = (),
    n_image_tokens: float = 0,
) -> Vocabulary:
    """Learn and measure a vocabulary, or load the one that the config names.

    `markers` are texts that a collator searches for. Like a chat's headers, each gets a forced boundary on both sides.
    `n_image_tokens` is what images add to an example.
    """
    if learner.config.vocabulary:
        return _prebuilt(learner.model, learner.config.vocabulary, learner.config)
    renderer = Renderer(learner.model.tokenizer)
    length = len(examples) if length is None and isinstance(examples, Sized) else length
    corpus = make_corpus(examples, eval_examples, renderer, learner.config.seed, length, learner.config.response_marker)
    return learn_from_corpus(learner, corpus, renderer, shown_text, markers, n_image_tokens)


def learn_from_corpus(
    learner: Learner,
    corpus: Corpus,
    renderer: Renderer,
    shown_text: str | None = None,
    markers: Sequence[str] = (),
    n_image_tokens: float = 0,
) -> Vocabulary:
    config = learner.config
    earlier = learner.model.earlier if config.method != CONTROL else None
    with stage("Learning the vocabulary"):
        texts = (document.text for document in chain(corpus.learning, corpus.held_out))
        model = learner.model = learner.model.keeping_tokens_in(texts)
        base = _original_base(model) if earlier else model
        with BaseEncoder(examples_to_measure(corpus), base.bpe) as base_encoder:
            learned = learner.learn(
                corpus.learning, renderer.headers, renderer.prints_date, [*markers, *corpus.markers]
            )
            base_encoder.wait()
            new = wrap(learned.tokenizer, like=model.tokenizer)
            manifest = make_manifest(new, model.tokenizer, model.bpe.pattern, learned.boundaries, renderer)
            if learned.selection and learned.selection.encoder != "base":
                manifest["base_tokens"] = []  # Invariant 2 binds only the base's merges and encoder.
            if learned.selection and learned.selection.tails:
                manifest["tails"] = learned.selection.tails
            if model.bpe.resting and config.method == CONTROL:
                manifest[RESTING_KEY] = sorted(model.bpe.resting)
            if earlier:
                manifest = grown_manifest(earlier, new, manifest)
            new.init_kwargs[MANIFEST_KEY] = manifest | {"method": config.method, "model_type": model.model_type}
            reporter = Reporter(base.tokenizer, new, learned, corpus, config, model.shape, base_encoder)
            report = reporter.report(shown_text, n_image_tokens)
    if earlier:
        afresh = learn_from_corpus(Learner(base, config), corpus, renderer, markers=markers)
        complete_report(report, earlier.report, afresh.report, has_real_base=base.tokenizer is not model.tokenizer)
        n_old = len(earlier.tokenizer)
        warn(f"the model is adapted already. Its {n_old:,} tokens keep their ids, and it gains {len(new) - n_old:,}.")
    return Vocabulary(new, report)


def _original_base(model: BaseModel) -> BaseModel:
    """That of an adapted model. If it is not to be had, what is left of it stands in."""
    tokenizer = model.earlier and real_base(model.earlier.report)
    return BaseModel.load(tokenizer) if tokenizer else replace(model, earlier=None)


def _prebuilt(model: BaseModel, folder: Any, config: VocabXConfig) -> Vocabulary:
    vocabulary = Vocabulary.load(folder, model.tokenizer, config.exclude)
    built_for = repo_file(str(folder), "chat_template.jinja")
    template = model.tokenizer.chat_template
    if built_for and isinstance(template, str) and template.strip() != built_for.read_text(encoding="utf-8").strip():
        raise VocabXError(
            f"The vocabulary in {folder} was built for another chat template, so its tokens may cross from a prompt "
            "into its answer. Use the same template for both, or build it again."
        )
    if config.own_answers is True:  # Training reads this, whatever the vocabulary was built for.
        vocabulary.report.options["own_answers"] = True
    return vocabulary
