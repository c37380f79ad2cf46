"""The presets: how much evidence a new token needs, and which of the policy's rules apply."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    min_examples: int
    """The fewest examples that a new token must occur in."""
    saving_ratio: float = 0
    """A new token must also save this many generated tokens for each of `min_examples`, after all the others."""
    is_for_training: bool = True
    """Whether tokens must be learnable: every rule of `vocabulary.policy` applies, and protections are looked for.

    Without it, a macro may also start and end between digits and inside camelCase, and long numbers are not private.
    """
    warning: str = ""


PRESETS = {
    # A phrase of ten examples is common to several people's text. Each new token is one more choice for the model to
    # learn, and those that save little, being short or nearly the same as another, cost most accuracy for their saving.
    "safe": Preset(min_examples=10, saving_ratio=3),
    # A teacher's probabilities say more than a label does, so fewer examples teach a token.
    "distill": Preset(min_examples=8),
    "max": Preset(
        min_examples=2,
        is_for_training=False,
        warning="preset='max' admits tokens that are too rare for a fine-tune to learn, and lets them start and end "
        "inside numbers and words. Compare the trained model with a control before serving it.",
    ),
}
