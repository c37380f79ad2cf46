"""The reference methods, one module each. docs/methods.md says where each departs from its paper."""

from collections.abc import Callable

from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.methods import boundless_bpe, fvt, inplace_bpe, mwt, pruned_bpe, superbpe
from vocabx_hf.vocabulary.methods.task import Task

REFERENCE_METHODS: dict[str, Callable[[Task], Choice]] = {
    "fvt": fvt.choose,
    "mwt": mwt.choose,
    "inplace_bpe": inplace_bpe.choose,
    "superbpe": superbpe.choose,
    "boundless_bpe": boundless_bpe.choose,
    "pruned_bpe": pruned_bpe.choose,
}
