"""The presets: how much evidence a new token needs, and what is protected from it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    min_documents: int
    """The fewest examples that a macro must occur in."""
    enforce_min_count: bool
    """Whether every new token must reach `min_documents` in the final encoding, so that a fine-tune can learn it."""
    min_saving: int
    """Where the model writes free text, the fewest tokens that a new token must save, unless it is structure."""
    splits_words: bool
    """Whether a macro may start and end between digits, inside camelCase, and inside clauses without spaces."""
    finds_protections: bool
    """Whether `protect` defaults to "auto"."""
    strict_privacy: bool
    """Whether long numbers and key-like strings are private too."""
    spares_numbers: bool = False
    """Whether no macro in free text may hold a number. With little evidence asked for, computed ones would get in."""
    min_predictability: float = 0
    """In free text, how often a phrase that has begun must go on as the macro does. Below it, the macro is a choice."""
    warning: str = ""


PRESETS = {
    "safe": Preset(
        min_documents=25,
        enforce_min_count=True,
        min_saving=250,
        min_predictability=0.8,
        splits_words=False,
        finds_protections=True,
        strict_privacy=True,
    ),
    "distill": Preset(
        min_documents=8,
        enforce_min_count=True,
        min_saving=8,
        spares_numbers=True,
        splits_words=False,
        finds_protections=True,
        strict_privacy=True,
    ),
    "max": Preset(
        min_documents=2,
        enforce_min_count=False,
        min_saving=0,
        splits_words=True,
        finds_protections=False,
        strict_privacy=False,
        warning="preset='max' admits tokens that are too rare for a fine-tune to learn, and lets them start and end "
        "inside numbers and words. Compare the trained model with a control before serving it.",
    ),
}
