"""The words that name a data set's splits, in the names of files, folders, sheets and keys."""

import re

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?:set|data)?(?![a-z])")


def split_named(name: str) -> str | None:
    """
    >>> split_named("sft_dev-00001"), split_named("contest")
    ('validation', None)
    """
    words = SPLIT_WORD.findall(name.lower())
    return _SPLITS[words[-1]] if words else None


def is_split(name: str, split: str) -> bool:
    """Whether a name is of the split that was asked for, which may have a name of its own, such as `train_sft`."""
    if (split := split.lower()) in _SPLITS:
        return split_named(name) == _SPLITS[split]
    return re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", name.lower()) is not None
