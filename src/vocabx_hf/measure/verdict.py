"""From two models' scores on the same examples to a verdict: a paired test of non-inferiority.

A *score* says how well the task is done, and must be shown to lose no more than the margin. A *check* looks for one
fault of writing. It can fail a model and cannot pass one, and its noise alone holds up no verdict.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from vocabx_hf.report import CHECKS, PASSING
from vocabx_hf.report.sections import Comparison, Verdict

Pairs = Sequence[tuple[float, float]]
"""Each example's (control's score, adapted model's score)."""
Scale = tuple[float, float]
"""A metric's lowest and highest score."""

# Below this, the normal interval is too rough.
MIN_EXAMPLES = 30
# The chance that the truth lies beyond one end of a 95% interval.
_TAIL = 0.025
# A share that is computed in floating point may land just outside 0 to 1.
_ROUNDING = 1e-3
# A check's loss that may be chance is let through up to this many margins.
_NOISE_IN_MARGINS = 2
# These two are in percent of the references', and may move by this percentage of the control's. Greedy answers
# lose some variety to any further training.
_BANDS = {"length": 7, "variety": 30}
# A control recalls references that the second stage never shows. After one epoch, a grader's control led by 5.5% of its
# chrF on those, and by 1.4% on unseen prompts. More epochs would widen that.
_REMEMBERED_SHARE = 0.1
_Z = NormalDist().inv_cdf(1 - _TAIL)


@dataclass(frozen=True)
class _Finding:
    comparison: Comparison
    is_tie: bool = False
    """Whether it is unclear only because the two models never differ."""
    is_noise: bool = False
    """Whether it is a check that is unclear, with no sign of a loss."""


def judge(
    scores: Mapping[str, Pairs], margin: float, scales: Mapping[str, Scale] | None = None, n_examples: int | None = None
) -> tuple[Verdict, str, list[Comparison]]:
    """The verdict over all the metrics, its reason, and each metric's comparison.

    `n_examples` counts all that were judged. A metric may apply to only some of them.

    >>> judge({"exact_match": [(1, 1)] * 900 + [(1, 0)] * 100}, 1)[0]
    'worse'
    """
    scores = {name: pairs for name, pairs in scores.items() if pairs}
    n_all = n_examples or max(map(len, scores.values()))
    checks = scores.keys() & CHECKS if scores.keys() - CHECKS else set()
    # Each metric on which the models differ may show a loss by chance, so they share the upper tail.
    n_differing = sum(any(control != adapted for control, adapted in pairs) for pairs in scores.values())
    test = _Test(margin, n_all, _TAIL / max(n_differing, 1))
    findings = [
        test.profile(name, pairs)
        if name in checks and name in _BANDS
        else test.compare(name, pairs, (scales or {}).get(name), name in checks)
        for name, pairs in scores.items()
    ]
    deciding = _deciding(findings, checks, n_all)
    return deciding["verdict"], deciding["reason"], [finding.comparison for finding in findings]


def on_seen_prompts(verdict: Verdict, reason: str, comparisons: Sequence[Comparison]) -> tuple[Verdict, str]:
    """What is left of a verdict and its reason, if the control was trained on the prompts."""
    advice = "Give --eval-data that it never saw."
    if verdict in PASSING:
        return "unclear", f"The control was trained on these prompts. {advice}"
    if verdict == "worse" and all(_may_be_memory(each) for each in comparisons if each["verdict"] == "worse"):
        return "unclear", f"{reason} But the control was trained on these prompts, which favours it. {advice}"
    return verdict, reason


def _may_be_memory(loss: Comparison) -> bool:
    """Whether it is a score's, and no more than a control gains from having trained on the references."""
    return loss["metric"] not in CHECKS and loss["adapted"] >= (1 - _REMEMBERED_SHARE) * loss["control"]


def _deciding(findings: Sequence[_Finding], checks: set[str], n_all: int) -> Comparison:
    """The comparison whose verdict is the model's."""
    comparisons = [finding.comparison for finding in findings]
    if worse := [each for each in comparisons if each["verdict"] == "worse"]:
        return worse[0]
    scores = [each for each in comparisons if each["metric"] not in checks]
    passed = [each for each in scores if each["verdict"] in PASSING]
    is_clear = any(each["examples"] > n_all / 2 for each in passed)
    unclear = [
        finding.comparison
        for finding in findings
        if finding.comparison["verdict"] == "unclear" and not finding.is_noise and not (finding.is_tie and is_clear)
    ]
    if unclear:
        return max(unclear, key=lambda each: each.get("passing_margin", math.inf))
    preferred = "better" if all(each["difference"] >= 0 for each in scores) else "same"
    return max(passed, key=lambda each: each["verdict"] == preferred)


@dataclass(frozen=True)
class _Test:
    margin: float
    n_all: int
    upper_tail: float

    def compare(self, name: str, given: Pairs, scale: Scale | None, is_check: bool) -> _Finding:
        pairs, span, point = _in_points(given, scale)
        found = _measured(name, pairs, span, point, (_TAIL, self.upper_tail))
        low, high = found["interval"]
        # The margin is a loss over all examples, so a rare kind of answer needs no more of them than a common one.
        point_overall = point * self.n_all / len(pairs)
        allowed = self.margin * point_overall

        if self.n_all < MIN_EXAMPLES:
            needed = max(_n_for_ties(self.margin * point, span), MIN_EXAMPLES)
            reason = f"{self.n_all:,} examples are too few. Even two models that always agree need {needed:,}."
            return _Finding(_with(found, "unclear", reason))
        if not is_check and len(pairs) > self.n_all / 2 and not any(control for control, _ in pairs):
            reason = f"The control gets nothing right by {name}, so there is nothing to compare with."
            return _Finding(_with(found, "unclear", reason))
        if low > 0:
            return _Finding(_with(found, "better", f"The whole interval of {name} is above 0."))
        if low > -allowed:
            return _Finding(_with(found, "same", f"The interval of {name} rules out a larger loss than you accept."))
        if high < 0 and found["difference"] < -self.margin * point:
            reason = f"The loss in {name} is more than you accept, and its whole interval is below 0."
            return _Finding(_with(found, "worse", reason))

        found["passing_margin"] = math.floor(round(-low / (point_overall or 1) * 10, 6) + 1) / 10
        shown = f"{name} shows a loss" if high < 0 else f"{name} shows no clear difference"
        reason = (
            f"The interval of {shown}, and does not rule out a larger loss than you accept. At this difference about "
            f"{self._n_to_settle(pairs, span, allowed):,} examples would settle it, or a margin of "
            f"{found['passing_margin']:g}."
        )
        is_noise = is_check and high >= 0 and found["difference"] >= -_NOISE_IN_MARGINS * allowed
        return _Finding(_with(found, "unclear", reason), not (found["wins"] or found["losses"]), is_noise)

    def profile(self, name: str, given: Pairs) -> _Finding:
        """Length and variety have no best value. They should stay near the control's, or move to the references'."""
        pairs = [(100 * control, 100 * adapted) for control, adapted in given]
        # A change either way may fail the model, so both ends of the interval move out.
        found = _measured(name, pairs, 100, 1, (self.upper_tail / 2, self.upper_tail / 2))
        low, high = found["interval"]
        control, adapted = found["control"], found["adapted"]
        band = control * max(_BANDS[name], self.margin) / 100
        is_nearer = abs(adapted - 100) <= abs(control - 100)
        change = f"The answers' {name} is {adapted / (control or 1) - 1:+.0%} against the control's"

        if self.n_all < MIN_EXAMPLES or not control:
            return _Finding(_with(found, "unclear", f"There is too little text to compare its {name}."), is_noise=True)
        if low >= -band and (high <= band or name == "variety"):
            return _Finding(_with(found, "same", f"{change}."))
        if abs(adapted - control) <= band or low <= 0 <= high:
            return _Finding(_with(found, "unclear", f"{change}, give or take more than is allowed."), is_noise=True)
        if not is_nearer:
            return _Finding(_with(found, "worse", f"{change}, and further from the references'."))
        if adapted > control and name == "length":
            reason = f"{change}. That is nearer the references', but padding would raise the scores too."
            return _Finding(_with(found, "unclear", reason))
        return _Finding(_with(found, "same", f"{change}, and nearer the references'."))

    def _n_to_settle(self, pairs: Pairs, span: float, allowed: float) -> int:
        """To two figures, the n at which reach² / n + (gap * n_for_ties / n)² = gap²."""
        differences = _differences(pairs)
        difference = float(differences.mean())
        gap = difference + allowed if difference > -allowed else -difference
        squared_reach = _Z**2 * float(differences.var())
        half = squared_reach / max(gap, span / 1e4, 1e-9) ** 2 / 2
        n_needed = (half + math.hypot(half, _n_for_ties(gap, span))) * self.n_all / len(pairs)
        return max(int(float(f"{n_needed:.2g}")), self.n_all + 1)


def _measured(name: str, pairs: Pairs, span: float, point: float, tails: tuple[float, float]) -> Comparison:
    """The figures as they are printed, so that no verdict rests on a digit that the reader lacks."""
    control, adapted = (fmean(side) for side in zip(*pairs, strict=True))
    differences = _differences(pairs)
    # One more win and one more loss are assumed (Bonett and Price, 2012), so that a few ties prove nothing.
    padded = np.append(differences, [span, -span])
    centre = float(padded.mean())
    error = float(padded.std(ddof=1)) / math.sqrt(len(padded))
    low = centre - NormalDist().inv_cdf(1 - tails[0]) * error
    high = centre + NormalDist().inv_cdf(1 - tails[1]) * error
    digits = 2 - min(math.floor(math.log10(point or 1)), 0)
    return {
        "metric": name,
        "examples": len(pairs),
        "control": round(control, digits),
        "adapted": round(adapted, digits),
        "difference": round(adapted - control, digits),
        "interval": [round(low, digits), round(high, digits)],
        "confidence": round(1 - sum(tails), 3),
        "wins": int((differences > 0).sum()),
        "losses": int((differences < 0).sum()),
        "verdict": "unclear",
        "reason": "",
    }


def _with(found: Comparison, verdict: Verdict, reason: str) -> Comparison:
    return {**found, "verdict": verdict, "reason": reason}


def _differences(pairs: Pairs) -> np.ndarray:
    return np.array([adapted - control for control, adapted in pairs], dtype=float)


def _in_points(pairs: Pairs, scale: Scale | None) -> tuple[Pairs, float, float]:
    """(the scores, the span from the lowest possible to the highest, what one point of the margin is).

    Scores on a known scale become points out of 100. Of others, a point is a hundredth of the control's mean.
    """
    lowest, highest = min(map(min, pairs)), max(map(max, pairs))
    if scale is None and lowest >= -_ROUNDING and highest <= 1 + _ROUNDING:
        scale = (0, 1)
    if scale is None:
        return pairs, max(highest, 0) - min(lowest, 0), abs(fmean(control for control, _ in pairs)) / 100
    factor = 100 / (scale[1] - scale[0])
    return [((control - scale[0]) * factor, (adapted - scale[0]) * factor) for control, adapted in pairs], 100, 1


def _n_for_ties(gap: float, span: float) -> int:
    """The examples at which the assumed win and loss alone move the interval by less than `gap`."""
    return math.ceil(_Z * span * math.sqrt(2) / max(gap, span / 1e4, 1e-9))
