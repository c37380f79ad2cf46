"""The verdict of `vocabx evaluate`, as a sentence and as tables."""

from __future__ import annotations

from vocabx_hf.publish.table import Quoted, Table
from vocabx_hf.report import change, printable, sections


def verdict_sentence(result: sections.Evaluation) -> str:
    accepted = f"{result['margin']:g} point{'' if result['margin'] == 1 else 's'}"
    return (
        f"Verdict: {result['verdict']}, against a control, where a loss of {accepted} is accepted. {result['reason']}"
    )


def evaluation_table(result: sections.Evaluation) -> Table:
    rows = [
        [
            Quoted(printable(each["metric"])),
            f"{each['control']:.1f}",
            f"{each['adapted']:.1f}",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(each["difference"], *each["interval"]),
            each["verdict"],
        ]
        for each in result["metrics"]
    ]
    caption = f"Measured on {result['data']}."
    if result["generated_tokens"]["before"]:
        caption += f" Generated tokens, where both models stopped: {change(result['generated_tokens'])}."
    if any((unfinished := result["unfinished"]).values()):
        caption += (
            f" Answers that did not stop: {unfinished['before']:,} of the control's, {unfinished['after']:,} of ours."
        )
    interval = f"Difference, {result['metrics'][0]['confidence']:.0%} interval"
    return Table("Against the control", caption, ["Metric", "Control", "Adapted", interval, "Verdict"], rows)


def disagreement_table(result: sections.Evaluation) -> Table:
    rows: list[list[str]] = [
        [Quoted(printable(text)) for text in (each["prompt"], each["reference"], each["control"], each["adapted"])]
        for each in result["disagreements"]
    ]
    caption = "The examples on which the scores differ most, either way. A long text shows only its end."
    return Table("Where the models disagree", caption, ["Prompt", "Reference", "Control", "Adapted"], rows)
