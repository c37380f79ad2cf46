"""`VocabXTokenizerTrainer`: rows in, tokenizer and report out."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.options import Options
from vocabx_hf.report import Report
from vocabx_hf.vocabulary.adapted import MANIFEST_KEY, wrap
from vocabx_hf.vocabulary.manifest import make_manifest
from vocabx_hf.vocabulary.reporting import Reporter, rows_to_measure
from vocabx_hf.vocabulary.start import Start
from vocabx_hf.vocabulary.tally import Baseline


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
        self._start = Start(base_tokenizer, Options.from_keywords(options), chat_template, model_config)
        self._example = example
        self._returns_backend = isinstance(base_tokenizer, Tokenizer)

    def train_from_iterator(
        self, iterator: Iterable[Any], length: int | None = None, *, eval_data: Iterable[Any] | None = None
    ) -> Any:
        """Return the new tokenizer, of the same kind as the base, and fill `report`.

        `iterator` is read once. It yields strings, batches of strings, or rows in any of TRL's SFT formats;
        `length` is for the progress bar. The report is measured on `eval_data`, or else on at most 2% of the
        rows, which are kept from the learning.
        """
        start, base, renderer = self._start, self._start.tokenizer, Renderer(self._start.tokenizer)
        length = len(iterator) if length is None and isinstance(iterator, Sized) else length
        corpus = make_corpus(iterator, eval_data, renderer, start.options.seed, length)
        with Baseline(rows_to_measure(corpus), start.base) as baseline:
            learnt = start.learner.learn(corpus.learning, renderer.headers)
            baseline.wait()
            new = wrap(learnt.tokenizer, like=base)
            manifest = make_manifest(new, base, learnt.cuts, renderer)
            if learnt.choice and learnt.choice.encoder != "base":
                manifest["base_tokens"] = []  # Invariant 2 binds only the base's merges and encoder.
            manifest |= {"method": start.options.method, "model_type": start.config.get("model_type")}
            new.init_kwargs[MANIFEST_KEY] = manifest
            reporter = Reporter(base, new, learnt, corpus, start.options, start.shape, baseline)
            self.report = new.vocabx_report = reporter.report(self._example)
        return learnt.tokenizer if self._returns_backend else new
