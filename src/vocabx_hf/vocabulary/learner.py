"""From rendered examples to a `tokenizers.Tokenizer`: protect, let the method choose, assemble."""

from __future__ import annotations

import copy
import json
import re
import sys
from calendar import day_abbr, day_name, month_abbr, month_name
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.corpus.rendering.template import Header
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.options import DEFAULT_VOCAB_SIZE, VocabXConfig
from vocabx_hf.prices import ModelShape, row_share
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.protection.boundaries import ForcedBoundaries, plan_boundaries
from vocabx_hf.protection.keys import Protections, find_protections
from vocabx_hf.registry import CONTROL, METHODS
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import base_ids_of
from vocabx_hf.tokenizer.earlier import EarlierVocabulary, growth_obstacle
from vocabx_hf.tokenizer.loading import config_ids, config_words, load_tokenizer, repo_config, report_of
from vocabx_hf.tokenizer.manifest import RESTING_KEY, is_adapted, manifest_of
from vocabx_hf.tokenizer.patterns import trie
from vocabx_hf.vocabulary.assemble import assemble
from vocabx_hf.vocabulary.bpe.prune import MergeTree
from vocabx_hf.vocabulary.growth import check_options, grown_selection, with_earlier_boundaries
from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.lattice.build import LatticeBuilder
from vocabx_hf.vocabulary.lattice.marks import SpanTagger
from vocabx_hf.vocabulary.methods import Budget, MethodInput, NewToken, SearchSettings, Selection, aligned
from vocabx_hf.vocabulary.methods.vocabx.policy import rules_of


@dataclass(frozen=True)
class BaseModel:
    """What is known of the model before any example is read."""

    tokenizer: FastTokenizer
    bpe: BaseBpe
    merge_tree: MergeTree
    shape: ModelShape | None
    model_type: str | None
    stops: Sequence[str] = ()
    """The ordinary tokens that a config names as ending an answer. Inside a new token, they would end none."""
    banned: Sequence[str] = ()
    """The words that a config bans, biases or forces. Inside a new token, they would escape that."""
    earlier: EarlierVocabulary | None = None
    """If the model is adapted already. `tokenizer` is then its own, with the new tokens at rest."""

    @classmethod
    def to_train(cls, source: Any, chat_template: str | None = None, config: Any = None) -> BaseModel:
        """As `load`, but the model may be an adapted one, whose vocabulary is to grow."""
        tokenizer = load_tokenizer(source)
        if not is_adapted(tokenizer):
            return cls.load(tokenizer, chat_template, config)
        report = report_of(tokenizer)
        if obstacle := growth_obstacle(tokenizer, report):
            raise VocabXError(f"This model's vocabulary cannot grow, since {obstacle}. Start from its base model.")
        assert report
        earlier = EarlierVocabulary(tokenizer, report)
        model = cls.load(earlier.at_rest(), chat_template, config)
        shape = model.shape and replace(model.shape, n_head_rows=report.rows["before"])
        return replace(model, shape=shape, earlier=earlier)

    @classmethod
    def load(cls, source: Any, chat_template: str | None = None, config: Any = None) -> BaseModel:
        tokenizer = load_tokenizer(source)
        if is_adapted(tokenizer):
            raise VocabXError(
                "This tokenizer is adapted already. Start from the base model's own tokenizer, or train this model "
                "again, with `vocabx adapt` or the callback, to add tokens to it."
            )
        if chat_template:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = chat_template
        name, backend = tokenizer.name_or_path, tokenizer.backend_tokenizer
        config = repo_config(name, "config.json") if config is None else config
        config = config if isinstance(config, Mapping) else config.to_dict()
        if config.get("model_type") == "gpt_oss":
            raise VocabXError(
                "vLLM's chat endpoint splits gpt-oss prompts with its own copy of the base's vocabulary, and would "
                "answer nonsense with a new one, with no error. Use a model of another family."
            )
        configs = {"generation": repo_config(name, "generation_config.json"), **config}
        named = {backend.id_to_token(i) for _, ids in config_ids(configs) for i in ids} - {None}
        words = list(config_words(configs))
        named |= {backend.id_to_token(i) for ids in words for i in ids} - {None}
        template = str(tokenizer.chat_template)
        named |= {token for token in tokenizer.get_added_vocab() if token in template}
        if "strftime_now" in template:  # It prints today's date, and the data shows one day's.
            names = [name for each in (month_name, month_abbr, day_name, day_abbr) for name in each]
            named |= {token for name in names for token in tokenizer.tokenize(f"{name} {name}")}
        bpe = BaseBpe(backend, named | set(tokenizer.all_special_tokens), manifest_of(tokenizer).get(RESTING_KEY, ()))
        stop_ids = {i for key, ids in config_ids(configs) if key.endswith("eos_token_id") for i in ids}
        stop_ids -= {*tokenizer.get_added_vocab().values()}
        stops = [text for i in sorted(stop_ids) if (text := backend.decode([i]))]
        # Nearly every token holds a space. The swap extends its ban to those that hold it as a token of its own.
        banned = sorted({backend.decode(ids) for ids in words} - {"", " "})
        shape = ModelShape.from_config(config)
        return cls(tokenizer, bpe, MergeTree(bpe), shape, config.get("model_type"), stops, banned)

    def banned_in(self, documents: DocumentStore) -> list[str]:
        """A config may ban thousands of words, and each one that is barred costs a pass over the text."""
        if not self.banned:
            return []
        find = re.compile(f"(?=({trie(self.banned)}))").findall
        longest = {word for document in documents for word in find(self.bpe.normalise(document.text))}
        starts = {word[:end] for word in longest for end in range(1, len(word) + 1)}
        return sorted(starts.intersection(self.banned))

    def keeping_tokens_in(self, texts: Iterable[str]) -> BaseModel:
        """The same model, but with the reserved tokens that the texts use kept. Unused ones may be dropped."""
        spare = self.bpe.once_added - self.bpe.whitespace_runs
        if not spare:
            return self
        find = re.compile(trie(spare)).findall
        used = {token for text in texts for token in find(text)}
        if not used:
            return self
        bpe = BaseBpe(self.bpe.tokenizer, self.bpe.named | used, self.bpe.resting)
        return replace(self, bpe=bpe, merge_tree=MergeTree(bpe))


@dataclass(frozen=True)
class LearnedVocabulary:
    """A new tokenizer, with the workings that its manifest and its report are made from."""

    tokenizer: Tokenizer
    protections: Protections
    boundaries: ForcedBoundaries
    selection: Selection | None = None
    new_tokens: list[NewToken] = field(default_factory=list)
    """Best first."""
    builder: LatticeBuilder | None = None

    def n_tokens_by_own_encoder(self, documents: DocumentStore, base: BaseBpe) -> int | None:
        """The documents' tokens under the method's own encoder, if that is not the file's."""
        if not (self.selection and self.selection.count_own and self.builder):
            return None
        texts = [base.normalise(document.text) for document in documents]
        segments = [text[start:end] for text in texts for start, end in self.builder.segments(text, guarded=False)]
        others = [segment for segment in segments if segment not in self.boundaries.decisions]
        n_added = sum(len(base.added_pattern.findall(text)) for text in texts)
        return n_added + len(segments) - len(others) + self.selection.count_own(others)


class Learner:
    """Checks what it can when it is made, so that a bad option fails before any data is read."""

    def __init__(self, model: BaseModel, config: VocabXConfig, settings: SearchSettings | None = None) -> None:
        self.model, self.config, self._settings = model, config, settings or SearchSettings()
        self._row_share = 0.0
        rules_of(config)  # An unknown rule fails now.
        if model.earlier:
            check_options(model.earlier, config)
        if config.vocab_size == "auto":
            if config.method != CONTROL and not METHODS[config.method].values_tokens:
                raise VocabXError(
                    f"method={config.method!r} does not price its tokens, so vocab_size='auto' means nothing to it. "
                    "Give vocab_size as a number."
                )
            if (share := row_share(config.prices, model.shape)) is None:
                raise VocabXError(
                    "vocab_size='auto' prices the LM head from the model's config.json, and none with the model's "
                    "sizes was found. Name the model itself, pass model_config=, or give vocab_size as a number."
                )
            self._row_share = share
        self._check_room(model.merge_tree.n_added_outside, "byte and special tokens")

    def learn(
        self, documents: DocumentStore, headers: Sequence[Header], dated: bool = False, markers: Sequence[str] = ()
    ) -> LearnedVocabulary:
        """`dated` says that the chat template prints today's date. `markers` are texts that a collator seeks."""
        base, config = self.model.bpe, self.config
        if config.method == CONTROL:
            unchanged = Tokenizer.from_str(json.dumps(base.spec))
            return LearnedVocabulary(unchanged, Protections(AnswerScanner(base.added_pattern)), ForcedBoundaries())
        earlier = self.model.earlier
        sample = documents.head(self._settings.mined_bytes)
        protections = find_protections(sample, base, config, earlier.report.decision_keys if earlier else ())
        boundaries = plan_boundaries(base, [*headers, *(Header(text, False) for text in markers)], protections.keys)
        if earlier:
            may_grow = "growth" not in config.disabled_steps
            boundaries = with_earlier_boundaries(earlier, boundaries if may_grow else ForcedBoundaries())
        builders: list[LatticeBuilder] = []
        own_answers = config.own_answers is not False
        is_for_training = config.resolved_preset.is_for_training
        marker = SpanTagger(protections, is_for_training, base.space_joins_digits, dated, own_answers)

        def new_builder(atomiser: Atomiser) -> LatticeBuilder:
            builders.append(LatticeBuilder(base, boundaries, marker, config, documents.n_bytes, atomiser))
            return builders[-1]

        barred = list(map(base.normalise, [*config.exclude, *self.model.stops, *self.model.banned_in(documents)]))
        budget = self._budget(boundaries, protections)
        decisions = frozenset(boundaries.decisions)
        inputs = MethodInput(
            documents, new_builder, decisions, base, self.model.merge_tree, budget, config, self._settings, barred
        )
        method = METHODS[config.method]
        choose = resolve_name(f"vocabx_hf.vocabulary.methods.{method.module}:{method.function}")
        selection = self._without(barred, choose(inputs))
        if earlier:
            selection = grown_selection(earlier, selection, base, boundaries, documents, config)
        tokenizer = assemble(base, boundaries, selection, selection.splits_words or not is_for_training)
        if earlier and tokenizer.get_vocab_size() == len(earlier.tokenizer):  # With nothing to add, nothing changes.
            tokenizer = Tokenizer.from_str(json.dumps(earlier.spec))
        builder = builders[-1] if builders else None
        new_tokens = self._ranked(selection, boundaries.decisions, builder)
        return LearnedVocabulary(tokenizer, protections, boundaries, selection, new_tokens, builder)

    @property
    def max_size(self) -> int:
        if isinstance(self.config.vocab_size, int):
            return self.config.vocab_size
        base, merge_tree = self.model.bpe, self.model.merge_tree
        size = base.vocab_size if self._row_share else min(DEFAULT_VOCAB_SIZE, base.vocab_size)
        return max(size, int(merge_tree.required.sum()) + merge_tree.n_added_outside)

    def _check_room(self, n_set_aside: int, what: str) -> None:
        n_needed = int(self.model.merge_tree.required.sum()) + n_set_aside
        if self.max_size < n_needed:
            raise VocabXError(
                f"vocab_size={self.max_size} is below the {n_needed} {what} that must stay. "
                f"Pass vocab_size={n_needed} or more."
            )

    def _budget(self, boundaries: ForcedBoundaries, protections: Protections) -> Budget:
        base, merge_tree, config = self.model.bpe, self.model.merge_tree, self.config
        decisions = list(map(base.to_token_string, boundaries.decisions))
        merge_tree.require(decisions)
        n_set_aside = merge_tree.n_added_outside + sum(token not in base.index for token in decisions)
        self._check_room(n_set_aside, "byte, special and decision tokens")
        # New merges would change how the words that an adapted model knows are split.
        max_subwords = 0 if self.model.earlier else config.max_subwords
        return Budget(
            vocab_size=aligned(self.max_size, int(merge_tree.required.sum()) + n_set_aside),
            n_set_aside=n_set_aside,
            max_macros=sys.maxsize if config.max_macros is None else config.max_macros,
            max_subwords=sys.maxsize if max_subwords is None else max_subwords,
            min_examples=config.resolved_preset.min_examples,
            is_for_training=config.resolved_preset.is_for_training,
            min_saving=config.resolved_preset.saving_ratio * config.resolved_preset.min_examples,
            row_share=self._row_share,
            copies=protections.has_copies,
            may_grow=config.vocab_size is None,
        )

    def _without(self, barred: Sequence[str], selection: Selection) -> Selection:
        """A token that is built from a dropped one contains the same string, so no merge is left without a parent."""
        base = self.model.bpe
        strings = [base.to_token_string(text) for text in barred]
        new = (token for token in selection.tokens if strings and token not in base.index)
        dropped = {token for token in new if any(string in token for string in strings)}
        if not dropped:
            return selection
        return replace(
            selection,
            tokens=[token for token in selection.tokens if token not in dropped],
            merges=[pair for pair in selection.merges if dropped.isdisjoint((*pair, "".join(pair)))],
            new_tokens=[new for new in selection.new_tokens if new.token not in dropped],
            macros=[text for text in selection.macros if base.to_token_string(text) not in dropped],
            count_own=None,
        )

    def _ranked(self, selection: Selection, decisions: Iterable[str], builder: LatticeBuilder | None) -> list[NewToken]:
        base = self.model.bpe
        new_tokens = {new.token: new for new in selection.new_tokens if new.token not in base.index}
        for text in decisions:
            if (token := base.to_token_string(text)) not in base.index:
                n_uses = builder.decision_uses[text] if builder else 0
                n_saved = n_uses * (len(base_ids_of(base.tokenizer, token, base.byte_level)) - 1)
                new_tokens[token] = NewToken(token, "decision", n_uses, n_saved * self.config.prices.assistant)
        return sorted(new_tokens.values(), key=lambda token: (-token.gain, token.token))
