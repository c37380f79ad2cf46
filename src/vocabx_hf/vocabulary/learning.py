"""From rendered documents to a new tokenizer: protect, cut, mine, choose, prune, assemble."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from vocabx_hf.corpus import patterns
from vocabx_hf.corpus.protect import Finding, find_protections
from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import DEFAULT_VOCAB_SIZE, Options
from vocabx_hf.prices import ModelShape, row_share
from vocabx_hf.vocabulary.atoms import Atomiser
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.choice import Budget, Choice, NewToken, aligned
from vocabx_hf.vocabulary.cuts import Cuts, plan_cuts
from vocabx_hf.vocabulary.lattice import Layout
from vocabx_hf.vocabulary.methods import REFERENCE_METHODS
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.pruning import Ancestry
from vocabx_hf.vocabulary.selection import Selector
from vocabx_hf.vocabulary.spelling import pieces_of
from vocabx_hf.vocabulary.survey import Effort, Survey
from vocabx_hf.vocabulary.tokenizer_file import assemble
from vocabx_hf.vocabulary.unspaced import Unspaced, is_unspaced

# The fewest documents that must use a macro. One is no evidence of a repeat, and a fine-tune needs many.
MIN_DOCUMENTS = {"safe": 25, "max": 2}
# The fewest tokens that a token other than structure must save, where the model writes free text.
MIN_SAVING = {"safe": 250, "max": 0}


@dataclass(frozen=True)
class Learnt:
    tokenizer: Tokenizer
    findings: list[Finding]
    cuts: Cuts
    choice: Choice | None = None
    new_tokens: list[NewToken] = field(default_factory=list)
    """Best first."""
    layout: Layout | None = None

    def n_tokens_by_own_encoder(self, documents: Shelf, base: Base) -> int | None:
        """The documents' tokens under the method's own encoder, if that is not the file's."""
        if not (self.choice and self.choice.count_own and self.layout):
            return None
        texts = [base.normalise(document.text) for document in documents]
        stretches = [text[start:end] for text in texts for start, end in self.layout.stretches(text, guarded=False)]
        others = [stretch for stretch in stretches if stretch not in self.cuts.decisions]
        n_added = sum(len(base.added_pattern.findall(text)) for text in texts)
        return n_added + len(stretches) - len(others) + self.choice.count_own(others)


class Learner:
    """Checks what it can when it is made, so that a bad option fails before any data is read."""

    def __init__(
        self, base: Base, options: Options, shape: ModelShape | None, ancestry: Ancestry | None = None
    ) -> None:
        self.base, self.options = base, options
        self.row_share = 0.0
        if options.vocab_size == "auto":
            if options.method not in ("vocabx", "none"):
                raise VocabXError(
                    f"method={options.method!r} does not price its rows, so vocab_size='auto' means nothing to it. "
                    "Give vocab_size as a number."
                )
            if (share := row_share(options.prices, shape)) is None:
                raise VocabXError(
                    "vocab_size='auto' prices rows from the model's config.json, and none with the model's "
                    "sizes was found. Name the model itself, pass model_config=, or give vocab_size as a number."
                )
            self.row_share = share
        self.ancestry = ancestry or Ancestry(base)
        self._check_room(self.ancestry.n_rows_outside, "byte and special tokens")

    @property
    def ceiling(self) -> int:
        if isinstance(self.options.vocab_size, int):
            return self.options.vocab_size
        n_rows = self.base.n_rows if self.row_share else min(DEFAULT_VOCAB_SIZE, self.base.n_rows)
        return max(n_rows, int(self.ancestry.required.sum()) + self.ancestry.n_rows_outside)

    def _check_room(self, n_rows_set_aside: int, what: str) -> None:
        n_needed = int(self.ancestry.required.sum()) + n_rows_set_aside
        if self.ceiling < n_needed:
            raise VocabXError(
                f"vocab_size={self.ceiling} is below the {n_needed} {what} that must stay. "
                f"Pass vocab_size={n_needed} or more."
            )

    def learn(self, documents: Shelf, headers: Sequence[tuple[str, bool]], effort: Effort = Effort()) -> Learnt:  # noqa: B008
        base, options = self.base, self.options
        if options.method == "none":
            return Learnt(Tokenizer.from_str(json.dumps(base.spec)), [], Cuts())
        findings = find_protections(documents.split(effort.mined_bytes)[0], base.normalise, base.added_pattern, options)
        cuts = plan_cuts(base, headers, findings)
        budget = self._budget(cuts, findings)
        fine, layouts = options.preset == "max" and options.method == "vocabx", []

        def new_layout(pattern: str, fine: bool = False) -> Layout:
            layouts.append(Layout(base, cuts, findings, options, documents.n_bytes, Atomiser(pattern, fine)))
            return layouts[-1]

        if options.method == "vocabx":
            free = fine and options.max_macros is None and not budget.copies
            unspaced = Unspaced(base) if free and is_unspaced(documents) else None
            layout = new_layout(unspaced.pattern if unspaced else base.pattern, fine)
            survey = Survey(documents, layout, base, budget.min_documents, effort)
            choice = Selector(survey, base, self.ancestry, set(cuts.decisions), budget, unspaced).select()
            del survey
        else:
            choice = REFERENCE_METHODS[options.method](
                Task(documents, new_layout, base, self.ancestry, budget, options)
            )
        by_character = options.preset == "max" or bool(choice.pattern)
        tokenizer = assemble(base, cuts, choice, patterns.boundary(fine, by_character))
        return Learnt(tokenizer, findings, cuts, choice, self._ranked(choice, cuts, layouts[-1]), layouts[-1])

    def _ranked(self, choice: Choice, cuts: Cuts, layout: Layout) -> list[NewToken]:
        base = self.base
        new_tokens = {new.token: new for new in choice.new_tokens if new.token not in base.index}
        for piece in cuts.decisions:
            if (token := base.spell(piece)) not in base.index:
                n_saved = layout.decision_uses[piece] * (len(pieces_of(base.tokenizer, token, base.byte_level)) - 1)
                gain = n_saved * self.options.prices.assistant
                new_tokens[token] = NewToken(token, "decision", layout.decision_uses[piece], gain)
        return sorted(new_tokens.values(), key=lambda token: (-token.gain, token.token))

    def _budget(self, cuts: Cuts, findings: list[Finding]) -> Budget:
        base, options = self.base, self.options
        self.ancestry.require(map(base.spell, cuts.decisions))
        n_set_aside = self.ancestry.n_rows_outside + sum(
            base.spell(piece) not in base.index for piece in cuts.decisions
        )
        self._check_room(n_set_aside, "byte, special and decision tokens")
        return Budget(
            n_rows=aligned(self.ceiling, int(self.ancestry.required.sum()) + n_set_aside),
            n_rows_set_aside=n_set_aside,
            max_macros=sys.maxsize if options.max_macros is None else options.max_macros,
            max_subwords=sys.maxsize if options.max_subwords is None else options.max_subwords,
            min_documents=MIN_DOCUMENTS[options.preset],
            teachable=options.preset == "safe",
            row_share=self.row_share,
            min_saving=MIN_SAVING[options.preset],
            copies=any(finding.kind == "copy" for finding in findings),
        )
