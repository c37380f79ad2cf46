"""From two models' scores on the same examples to a verdict: a paired test of non-inferiority."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

from vocabx_hf.report.sections import Comparison, Verdict

MIN_EXAMPLES = 30
Pairs = Sequence[tuple[float, float]]
"""Each example's (control's score, adapted model's score)."""


Scale = tuple[float, float]
"""A metric's lowest and highest score."""
_CONFIDENCE = 0.95
# A share that is computed in floating point may land just outside 0 to 1.
_ROUNDING = 1e-3


def judge(
    scores: Mapping[str, Pairs], margin: float, scales: Mapping[str, Scale] | None = None, n_examples: int | None = None
) -> tuple[Verdict, str, list[Comparison]]:
    """The verdict over all the metrics, its reason, and each metric's comparison. To pass, a model must pass all.

    `n_examples` counts all that were judged. A metric may apply to only some of them.

    >>> judge({"exact_match": [(1, 1)] * 900 + [(1, 0)] * 100}, 1)[0]
    'worse'
    """
    scores = {name: pairs for name, pairs in scores.items() if pairs}
    n_all = n_examples or max(map(len, scores.values()))
    # Each metric may find a difference by chance. Together they must do so, either way, at most 5% of the time.
    strict = 1 - 0.1 / max(len(scores), 2)
    found = [_compare(name, pairs, (scales or {}).get(name), margin, n_all, strict) for name, pairs in scores.items()]
    has_no_loss = all(each["difference"] >= 0 for each in found)
    order = ["worse", "unclear", "better", "same"] if has_no_loss else ["worse", "unclear", "same", "better"]
    deciding = min(found, key=lambda each: order.index(each["verdict"]))
    return deciding["verdict"], deciding["reason"], found


class _Units(NamedTuple):
    pairs: Pairs
    span: float
    """From the lowest possible score to the highest."""
    point: float
    """What one point of the margin is."""


def _in_units(pairs: Pairs, scale: Scale | None) -> _Units:
    """Scores on a known scale become points out of 100. Of others, a point is a hundredth of the control's mean."""
    lowest, highest = min(map(min, pairs)), max(map(max, pairs))
    if scale is None and lowest >= -_ROUNDING and highest <= 1 + _ROUNDING:
        scale = (0, 1)
    if scale is None:
        return _Units(pairs, max(highest, 0) - min(lowest, 0), abs(fmean(theirs for theirs, _ in pairs)) / 100)
    low, factor = scale[0], 100 / (scale[1] - scale[0])
    return _Units([((theirs - low) * factor, (ours - low) * factor) for theirs, ours in pairs], 100, 1)


def _compare(name: str, given: Pairs, scale: Scale | None, margin: float, n_all: int, strict: float) -> Comparison:
    """`strict` is the confidence that it takes to call a model better or worse."""
    pairs, span, point = _in_units(given, scale)
    control, adapted = (fmean(side) for side in zip(*pairs, strict=True))
    difference, n = adapted - control, len(pairs)
    # One more win and one more loss are assumed (Bonett and Price, 2012), so that a few ties prove nothing.
    differences = [*(ours - theirs for theirs, ours in pairs), span, -span]
    centre, error = fmean(differences), stdev(differences) / math.sqrt(len(differences))
    low, high = centre - _z(_CONFIDENCE) * error, centre + _z(_CONFIDENCE) * error
    # The margin is a loss over all examples, so a rare kind of answer needs no more of them than a common one.
    allowed = margin * point * n_all / n

    verdict: Verdict = "unclear"
    if n_all < MIN_EXAMPLES:
        needed = max(_n_for_ties(margin * point, span), MIN_EXAMPLES)
        reason = f"{n_all:,} examples are too few. Even two models that always agree need {needed:,} at this margin."
    elif n > n_all / 2 and not any(theirs for theirs, _ in pairs):
        reason = (
            f"The control gets nothing right by {name}, so there is nothing to compare with. Train it for longer, "
            "check that the data is its task's, or give a metric that suits the answers."
        )
    elif centre - _z(strict) * error > 0:
        verdict, reason = "better", f"The whole interval of {name} is above 0."
    elif centre + _z(strict) * error < 0 and low <= -allowed and difference < -margin * point:
        verdict, reason = "worse", f"The loss in {name} is more than you accept, and its whole interval is below 0."
    elif low > -allowed:
        verdict, reason = "same", f"The interval of {name} rules out a larger loss than you accept."
    else:
        gap = difference + allowed if difference > -allowed else -difference
        squared_reach = _z(_CONFIDENCE) ** 2 * max(stdev(differences) ** 2 - span**2 * 2 / (n + 1), 0)
        needed = max(round(_n_needed(squared_reach, _n_for_ties(gap, span), gap) * n_all / n), n_all + 1)
        enough = math.ceil(-low * n / n_all / (point or 1) * 10) / 10
        reason = (
            f"The interval of {name} holds both a tie and a larger loss than you accept. At this difference about "
            f"{needed:,} examples would settle it, or a margin of {enough:g}."
        )
    return {
        "metric": name, "examples": n, "control": round(control, 2), "adapted": round(adapted, 2),
        "difference": round(difference, 2), "interval": [round(low, 2), round(high, 2)],
        "confidence": _CONFIDENCE, "verdict": verdict, "reason": reason,
    }  # fmt: skip


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def _n_for_ties(gap: float, span: float) -> int:
    """The examples at which the assumed win and loss alone move the interval by less than `gap`."""
    return math.ceil(_z(_CONFIDENCE) * span * math.sqrt(2) / max(gap, span / 1e4))


def _n_needed(squared_reach: float, n_for_ties: int, gap: float) -> int:
    """Solves squared_reach / n + (gap * n_for_ties / n) ** 2 = gap ** 2, to two figures."""
    half = squared_reach / max(gap, 0.01) ** 2 / 2
    return int(float(f"{half + math.hypot(half, n_for_ties):.2g}"))
