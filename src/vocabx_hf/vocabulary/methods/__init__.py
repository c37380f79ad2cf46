"""The ways to choose tokens: what every method is given, and what it hands back. `vocabx_hf.registry` lists them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.options import VocabXConfig
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.bpe.prune import MergeTree
from vocabx_hf.vocabulary.bpe.train import Merges
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.lattice.build import LatticeBuilder

MINERS = ("word", "line", "sentence", "expression", "structure")
SIZE_MULTIPLE = 64


@dataclass(frozen=True)
class SearchSettings:
    """Settings that users need not know of. The tests change them."""

    mined_bytes: int = 64 << 20
    """Candidates come from this much of the corpus. The rest is only counted."""
    sampled_from_bytes: int = 32 << 20
    sample_share: float = 0.1
    min_sample_gain: float = 20
    """Rounds are estimated until a token at the threshold would save fewer tokens than this in the sample."""


@dataclass(frozen=True)
class Budget:
    vocab_size: int
    """The most tokens in all."""
    n_set_aside: int
    """Tokens that the method does not choose: added tokens and decisions."""
    max_macros: int
    max_subwords: int
    min_examples: int
    is_for_training: bool
    """Whether every new token must reach `min_examples` in the final encoding, so that a fine-tune can learn it."""
    min_saving: float = 0
    """The fewest generated tokens that a new token must save in the training text."""
    row_share: float = 0
    """The share of a generated token's cost that one row of the LM head takes. If not 0, a token must save more."""
    copies: bool = False
    """Whether answers copy values from the prompt."""
    may_grow: bool = False
    """Whether to keep more base tokens than `vocab_size` allows, if pruning them would lengthen unseen text."""


@dataclass(frozen=True)
class MethodInput:
    documents: DocumentStore
    new_builder: Callable[[Atomiser], LatticeBuilder]
    """Its lattice respects the forced boundaries, and leaves out added tokens, decisions and private strings."""
    decisions: frozenset[str]
    base: BaseBpe
    merge_tree: MergeTree
    budget: Budget
    config: VocabXConfig
    settings: SearchSettings
    barred: Sequence[str] = ()
    """Normalised texts that no new token may contain."""

    @property
    def vocab_size(self) -> int:
        """The tokens that the method chooses, required ones included."""
        return self.budget.vocab_size - self.budget.n_set_aside

    @property
    def n_free(self) -> int:
        return self.vocab_size - int(self.merge_tree.required.sum())


@dataclass(frozen=True)
class NewToken:
    token: str
    """As tokenizer.json writes it."""
    kind: str
    uses: int
    gain: float

    @classmethod
    def of_merges(cls, merges: Merges, names: Sequence[str], counts: Array, kind: str) -> list[NewToken]:
        """`names` holds the tokens before the merges, and `counts` how often each of their sequences occurs."""
        uses = merges.encoded.uses(counts, len(names) + len(merges.gains))[len(names) :].tolist()
        columns = zip(merges.as_strings(names), uses, merges.gains.tolist(), strict=True)
        return [cls(left + right, kind, n_uses, gain) for (left, right), n_uses, gain in columns]


@dataclass(frozen=True)
class Selection:
    tokens: list[str]
    """In the order of their ids and as tokenizer.json writes them, without decisions and added tokens."""
    merges: list[tuple[str, str]]
    new_tokens: list[NewToken]
    macros: list[str] = field(default_factory=list)
    """Texts for the pre-tokenizer regex to isolate, longest first."""
    tails: list[str] = field(default_factory=list)
    """Texts that are a token only as a whole segment, since only an answer to a prefill needs them."""
    encoder: Literal["base", "words", "across_words", "fewest_tokens"] = "base"
    """`base` keeps the base's merges and pre-tokenizer regex, and `words` only the regex. The last is not BPE."""
    pattern: str | None = None
    """A pre-tokenizer regex in place of the base's. It takes scripts without spaces by the character."""
    splits_words: bool = False
    """As in `patterns.boundary`."""
    within_clauses: bool = False
    """Whether macros are cut out first, so that they may stand inside a clause of a script without spaces."""
    count_own: Callable[[list[str]], int] | None = None
    """Counts the tokens of segments under the method's own encoder, if the file can only come close to that."""
    token_values: Array | None = None
    """What each token that could be given up saves, as a share of the cost before."""
    cost_after: float | None = None


def aligned(vocab_size: int, n_needed: int) -> int:
    """Round down to a size that matrix kernels like, unless that would leave no room to choose."""
    rounded = vocab_size - vocab_size % SIZE_MULTIPLE
    return rounded if rounded >= n_needed + SIZE_MULTIPLE else vocab_size
