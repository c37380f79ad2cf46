"""`VocabXTokenizerTrainer`: rows in, tokenizer and report out."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import Options
from vocabx_hf.prices import ModelShape
from vocabx_hf.report import Report
from vocabx_hf.vocabulary.adapted import MANIFEST_KEY, manifest_of, wrap
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.learning import Learner
from vocabx_hf.vocabulary.manifest import make_manifest
from vocabx_hf.vocabulary.origin import config_ids, load_tokenizer, side_config
from vocabx_hf.vocabulary.reporting import Reporter


class VocabXTokenizerTrainer:
    """Learns a vocabulary from a task's rows, by what each token costs to serve.

    `base_tokenizer` is a transformers tokenizer, a `tokenizers.Tokenizer`, or a model's name or folder. It is
    not changed. `options` are those of docs/options.md. `model_config` is the model's config, for the tokens
    that it names and the cost of its head; by default it is read from beside the tokenizer. `example` is a
    text for the report to show split both ways.

        trainer = VocabXTokenizerTrainer("Qwen/Qwen3-0.6B", vocab_size=65_536)
        tokenizer = trainer.train_from_iterator(rows)
        print(trainer.report)
    """

    def __init__(
        self,
        base_tokenizer: Any,
        *,
        chat_template: str | None = None,
        model_config: Any = None,
        example: str | None = None,
        **options: Any,
    ) -> None:
        self.report: Report | None = None
        self._options = Options.from_keywords(options)
        self._example = example
        self._returns_backend = isinstance(base_tokenizer, Tokenizer)
        self._tokenizer = load_tokenizer(base_tokenizer)
        if manifest_of(self._tokenizer):
            raise VocabXError("This tokenizer is adapted already. Start from the base model's own tokenizer.")
        if chat_template:
            self._tokenizer = copy.deepcopy(self._tokenizer)
            self._tokenizer.chat_template = chat_template

        name = self._tokenizer.name_or_path
        config = side_config(name, "config.json") if model_config is None else model_config
        self._config = config if isinstance(config, Mapping) else config.to_dict()
        self._shape = ModelShape.from_config(self._config)
        backend = self._tokenizer.backend_tokenizer
        configs = {"generation": side_config(name, "generation_config.json"), **self._config}
        named = {backend.id_to_token(i) for _, ids in config_ids(configs) for i in ids} - {None}
        template = str(self._tokenizer.chat_template)
        named |= {token for token in self._tokenizer.get_added_vocab() if token in template}
        self._base = Base(backend, named | set(self._tokenizer.all_special_tokens))
        self._learner = Learner(self._base, self._options, self._shape)

    def train_from_iterator(
        self, iterator: Iterable[Any], length: int | None = None, *, eval_data: Iterable[Any] | None = None
    ) -> Any:
        """Return the new tokenizer, of the same kind as the base, and fill `report`.

        `iterator` is read once. It yields strings, batches of strings, or rows in any of TRL's SFT formats;
        `length` is for the progress bar. The report is measured on `eval_data`, or else on at most 2% of the
        rows, which are kept from the learning.
        """
        base, renderer = self._tokenizer, Renderer(self._tokenizer)
        length = len(iterator) if length is None and isinstance(iterator, Sized) else length
        corpus = make_corpus(iterator, eval_data, renderer, self._options.seed, length)
        learnt = self._learner.learn(corpus.learning, renderer.headers)
        new = wrap(learnt.tokenizer, like=base)
        manifest = make_manifest(new, base, learnt.cuts, renderer)
        manifest |= {"method": self._options.method, "model_type": self._config.get("model_type")}
        new.init_kwargs[MANIFEST_KEY] = manifest
        reporter = Reporter(base, new, learnt, corpus, self._options, self._shape, self._base.added_pattern)
        self.report = new.vocabx_report = reporter.report(self._example)
        return learnt.tokenizer if self._returns_backend else new
