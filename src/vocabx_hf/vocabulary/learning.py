"""From rendered documents to a new tokenizer: protect, cut, mine, choose, prune, assemble."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from vocabx_hf.corpus.document import Document
from vocabx_hf.corpus.protect import Finding, find_protections
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import DEFAULT_VOCAB_SIZE, Options
from vocabx_hf.prices import ModelShape, row_share
from vocabx_hf.vocabulary import patterns
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.cuts import Cuts, plan_cuts
from vocabx_hf.vocabulary.lattice import Lattice, build_lattice
from vocabx_hf.vocabulary.miners import MINERS
from vocabx_hf.vocabulary.pruning import Ancestry
from vocabx_hf.vocabulary.selection import Budget, NewToken, Selection, Selector, aligned
from vocabx_hf.vocabulary.spelling import pieces_of
from vocabx_hf.vocabulary.tokenizer_file import assemble

# The fewest documents that must use a new token. One is no evidence of a repeat, and a fine-tune needs many.
MIN_DOCUMENTS = {"safe": 25, "max": 2}


@dataclass(frozen=True)
class Learnt:
    tokenizer: Tokenizer
    findings: list[Finding]
    cuts: Cuts
    selection: Selection | None = None
    new_tokens: list[NewToken] = field(default_factory=list)
    """Best first."""


class Learner:
    """Checks what it can when it is made, so that a bad option fails before any data is read."""

    def __init__(self, base: Base, options: Options, shape: ModelShape | None) -> None:
        self.base, self.options = base, options
        self.row_share = 0.0
        if options.vocab_size == "auto":
            if (share := row_share(options.prices, shape)) is None:
                raise VocabXError(
                    "vocab_size='auto' prices rows from the model's config.json, and none with the model's "
                    "sizes was found. Name the model itself, pass model_config=, or give vocab_size as a number."
                )
            self.row_share = share
        self.ancestry = Ancestry(base)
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

    def learn(
        self,
        documents: Sequence[Document],
        headers: Sequence[tuple[str, bool]],
        miners: tuple[str, ...] = MINERS,
    ) -> Learnt:
        base, options = self.base, self.options
        if options.method == "none":
            return Learnt(Tokenizer.from_str(json.dumps(base.spec)), [], Cuts())
        documents = [document.map(base.normalise) for document in documents]
        findings = find_protections(documents, base.added_pattern, options)
        cuts = plan_cuts(base, headers, findings)
        self.ancestry.require(map(base.spell, cuts.decisions))
        n_set_aside = self.ancestry.n_rows_outside + sum(
            base.spell(piece) not in base.index for piece in cuts.decisions
        )
        self._check_room(n_set_aside, "byte, special and decision tokens")

        budget = Budget(
            n_rows=aligned(self.ceiling, int(self.ancestry.required.sum()) + n_set_aside),
            n_rows_set_aside=n_set_aside,
            max_macros=sys.maxsize if options.max_macros is None else options.max_macros,
            max_subwords=sys.maxsize if options.max_subwords is None else options.max_subwords,
            min_documents=MIN_DOCUMENTS[options.preset],
            teachable=options.preset == "safe",
            row_share=self.row_share,
            miners=miners,
        )
        boundary = patterns.boundary(within_numbers=options.preset == "max")
        lattice = build_lattice(documents, base, cuts, findings, boundary, options)
        selection = Selector(lattice, base, self.ancestry, set(cuts.decisions), budget).select()
        new_tokens = {token.token: token for token in (*selection.subwords, *selection.macros.values())}
        for piece in cuts.decisions:
            if (token := base.spell(piece)) not in base.index:
                new_tokens[token] = NewToken(
                    token, "decision", lattice.decision_uses[piece], self._gain(piece, lattice)
                )
        ranked = sorted(new_tokens.values(), key=lambda token: (-token.gain, token.token))
        return Learnt(assemble(base, cuts, selection, boundary), findings, cuts, selection, ranked)

    def _gain(self, decision: str, lattice: Lattice) -> float:
        n_pieces = len(pieces_of(self.base.tokenizer, self.base.spell(decision), self.base.byte_level))
        return (n_pieces - 1) * lattice.decision_uses[decision] * self.options.prices.assistant
