"""What every method is given, and what it hands back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from vocabx_hf.vocabulary.jit import Array

_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Budget:
    n_rows: int
    """The ceiling on all rows."""
    n_rows_set_aside: int
    """Rows that are given out elsewhere: added tokens and decisions."""
    max_macros: int
    max_subwords: int
    min_documents: int
    teachable: bool
    """Whether macros must follow the base's pieces, and subwords be common in the final encoding."""
    row_share: float = 0
    """If not 0, a row must save this share of the cost of all the generated text."""
    min_saving: int = 0
    """The tokens that a new token must save where the model writes free text, as `teaching` counts them."""
    copies: bool = False
    """Whether answers copy values from the prompt."""


@dataclass(frozen=True)
class NewToken:
    token: str
    """In the base's spelling."""
    kind: str
    uses: int
    gain: float


@dataclass(frozen=True)
class Choice:
    tokens: list[str]
    """The rows, in order and in the base's spelling, without decisions and added tokens."""
    merges: list[tuple[str, str]]
    new_tokens: list[NewToken]
    macros: list[str] = field(default_factory=list)
    """Texts for the pattern to isolate, longest first."""
    encoder: Literal["base", "words", "across_words", "fewest_tokens"] = "base"
    """`base` keeps the base's merges and word pattern, and `words` only the pattern. The last is not BPE."""
    pattern: str | None = None
    """Finds words, if the base's pattern does not. It takes scripts without spaces by the character."""
    count_own: Callable[[list[str]], int] | None = None
    """Counts stretches of text under the method's own encoder, if the file can only come close to that."""
    row_values: Array | None = None
    """What each row that could be given up saves, as a share of the cost before."""
    cost_after: float | None = None


def aligned(n_rows: int, n_needed: int) -> int:
    """Round down to the multiple of rows that matrix kernels like, unless that would leave no room to choose."""
    rounded = n_rows - n_rows % _ROW_MULTIPLE
    return rounded if rounded >= n_needed + _ROW_MULTIPLE else n_rows
