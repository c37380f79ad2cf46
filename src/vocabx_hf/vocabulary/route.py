"""The answer that `vocabx analyze` leads with: the saving, what is left, and the one step that would save more."""

from __future__ import annotations

from vocabx_hf.report import Report, saving, sections

# Below a tenth, the saving is about the spread between two timings of one server.
_WORTHWHILE = 0.1
_STEPS = {
    "prose": "add examples, since a phrase becomes a token once {least} of them have it",
    "structure": "give every answer the same keys in the same order, so that more of them fuse",
    "copied values": "have the answers copy less, since copied text keeps the base's tokens",
    "labels": "have the answers make fewer decisions, since each takes one token already",
}


def advise(report: Report, min_examples: int) -> sections.Route | None:
    remaining = report.tokens.get("remaining")
    if not remaining:
        return None
    saved = saving(report.tokens["fields"]["assistant"])
    parts = ", ".join(f"{share:.0%} {part}" for part, share in remaining.items() if share >= 0.005)
    step = _STEPS[max(remaining, key=remaining.__getitem__)].format(least=min_examples)
    if report.data["learnt_from"] < 10 * min_examples:
        step = _STEPS["prose"].format(least=min_examples)
    is_worthwhile = saved >= _WORTHWHILE
    use = "Use the callback, or `vocabx adapt`." if is_worthwhile else "That is too little to pay for a new vocabulary."
    return {
        "basis": "measured",
        "data": report.tokens["data"],
        "name": "callback" if is_worthwhile else "neither",
        "advice": f"The answers take {max(saved, 0):.0%} fewer tokens. {use}\n"
        f"The tokens that are left are {parts}.\nTo save more, {step}.",
    }
