"""The verdict of `vocabx evaluate`, as a sentence and as tables."""

from __future__ import annotations

from collections.abc import Sequence

from vocabx_hf.publish.table import Quoted, Table
from vocabx_hf.report import CHECKS, change, printable, sections

# The largest losses come first, and the JSON has the rest.
_N_ROWS = 10
# More of these is neither better nor worse.
_WITHOUT_FLIPS = ("length", "variety")


def verdict_sentence(result: sections.Evaluation) -> str:
    against = "a control" if _other(result) == "control" else "another adapted model"
    accepted = f"{result['margin']:g} point{'' if result['margin'] == 1 else 's'}"
    verdict = f"Verdict: {result['verdict']}, against {against}, where a loss of {accepted} is accepted."
    return f"{verdict} {result['reason']} {result.get('next_step', '')}".strip()


def evaluation_tables(result: sections.Evaluation) -> list[Table]:
    """The metrics, and those of the tables behind them that have rows."""
    tables = [
        _metrics(result),
        _key_scores(result, "By key", "The share of answers with the key right.", result.get("by_key", ())),
        _key_scores(result, "By label", "The share of a label's answers that have it.", result.get("by_label", ())),
        _confusions(result),
        _disagreements(result),
    ]
    return [table for table in tables if table.rows]


def _other(result: sections.Evaluation) -> str:
    return result.get("against", "control")


def _metrics(result: sections.Evaluation) -> Table:
    other = _other(result)
    spotless = [
        each for each in result["metrics"] if each["metric"] in CHECKS and each["control"] == each["adapted"] == 100
    ]
    rows = [
        [
            Quoted(printable(each["metric"])),
            f"{each['control']:.1f}",
            f"{each['adapted']:.1f}",
            "{} ({} to {})".format(*map(_signed, (each["difference"], *each["interval"]))),
            f"+{each['wins']:,} -{each['losses']:,}" if "wins" in each and each["metric"] not in _WITHOUT_FLIPS else "",
            each["verdict"],
        ]
        for each in result["metrics"]
        if each not in spotless
    ]
    sentences = [f"Measured on {result['data']}. Flips are the examples that got better and worse."]
    if any(each["metric"] == "length" for each in result["metrics"]):
        sentences.append("Length and variety are in percent of the references'.")
    if spotless:
        sentences.append(f"Both score 100 by {', '.join(each['metric'] for each in spotless)}.")
    if result["generated_tokens"]["before"]:
        sentences.append(f"Generated tokens, against the {other}'s: {change(result['generated_tokens'])}.")
    if any((unfinished := result["unfinished"]).values()):
        sentences.append(
            f"Answers that did not stop: {unfinished['after']:,}, against the {other}'s {unfinished['before']:,}."
        )
    header = ["Metric", other.capitalize(), "Adapted", "Difference (interval)", "Flips", "Verdict"]
    return Table(f"Against the {other}", " ".join(sentences), header, rows)


def _signed(figure: float) -> str:
    """With every digit that the verdict rests on."""
    return f"{figure:+.2f}" if round(figure, 2) == figure else f"{figure:+g}"


def _key_scores(result: sections.Evaluation, title: str, caption: str, scores: Sequence[sections.KeyScore]) -> Table:
    rows = [
        [
            Quoted(printable(f"{each['key']}: {each['label']}" if "label" in each else each["key"])),
            f"{each['answers']:,}",
            f"{each['control']:.1f}",
            f"{each['adapted']:.1f}",
        ]
        for each in scores[:_N_ROWS]
    ]
    if len(scores) > _N_ROWS:
        caption += f" These are the {_N_ROWS} of {len(scores):,} on which the adapted model does worst."
    return Table(title, caption, ["Key", "Answers", _other(result).capitalize(), "Adapted"], rows)


def _confusions(result: sections.Evaluation) -> Table:
    rows = [
        [
            *(Quoted(printable(text)) for text in (each["key"], each["expected"], each["written"])),
            f"{each['control']:,}",
            f"{each['adapted']:,}",
        ]
        for each in result.get("confusions", ())
    ]
    header = ["Key", "Expected", "Written", _other(result).capitalize(), "Adapted"]
    return Table("Confusions", "The adapted model's commonest, and how often each model made them.", header, rows)


def _disagreements(result: sections.Evaluation) -> Table:
    rows: list[list[str]] = [
        [Quoted(printable(text)) for text in (each["prompt"], each["reference"], each["control"], each["adapted"])]
        for each in result["disagreements"]
    ]
    caption = "The examples on which the scores differ most, either way. A long text shows only its end."
    header = ["Prompt", "Reference", _other(result).capitalize(), "Adapted"]
    return Table("Where the models disagree", caption, header, rows)
