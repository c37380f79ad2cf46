"""What a report says, as headlines, an example and tables."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import Any

from vocabx_hf.publish.tables import (
    ROLE_NAMES,
    Quoted,
    Table,
    evaluation_tables,
    figure,
    forecast_table,
    gpu_name,
    serving_table,
    serving_title,
)
from vocabx_hf.report import CHECKS, Report, saving, sections
from vocabx_hf.report.forecast import USUAL_CONCURRENCY

Headline = tuple[str, str, str]
"""(figure, what it is, its basis and data)"""

SOURCES = {
    "subword": "Subwords", "word": "Macros: long words", "line": "Macros: lines", "sentence": "Macros: sentences",
    "expression": "Macros: expressions", "structure": "Macros: structures", "phrase": "Phrases",
    "decision": "Decision tokens", "tail": "Endings of prefills",
    "head": "Smaller LM head", "cuts_and_pruning": "Boundaries and pruning",
    "fixed_system": "Fixed system prompt and tools",
}  # fmt: skip
_SHARES = {
    "exact_match": "Exact match", "valid_json": "Valid JSON", "stopped": "Answers that stop",
    "text_in_new_tokens": "Generated text in new tokens",
}  # fmt: skip
LIMITS = (
    "The vocabulary fits one task. Text from other domains takes more tokens than in the base, and other skills "
    "of the base may be worse.",
    "Token ids differ from the base's, so its LoRA adapters, draft models and tokenized data no longer fit.",
    "The new tokens spell out phrases that repeat in the training data.",
    "Estimates are worked out from token counts, and are no timings. `vocabx bench` measures on your own server.",
)
# An answer that is wholly wrong may still pass these.
_OF_FORM = CHECKS | {"valid_json", "call_tags"}
_N_TOKENS_SHOWN = 15
# An answer that runs away takes several times the tokens of one that stops, so a tenth of them undo most savings.
_MIN_STOPPED = 0.9


def fault_of(report: Report) -> str | None:
    """Why no saving is claimed for a model, if it was seen not to work."""
    quality: Mapping[str, Any] = report.quality or {}
    stopped = quality.get("stopped")
    is_ever_right = quality.get("partly_right") != 0
    if judged := report.evaluation:
        n_answers = judged.get("answers") or max(metric["examples"] for metric in judged["metrics"])
        stopped = 1 - judged["unfinished"]["after"] / n_answers
        of_content = [each for each in judged["metrics"] if each["metric"].partition(" (")[0] not in _OF_FORM]
        is_ever_right &= any(each["adapted"] for each in of_content or judged["metrics"])
    if stopped is not None and stopped < _MIN_STOPPED:
        return f"{1 - stopped:.0%} of its answers do not stop"
    if not is_ever_right:
        return "it got no answer right"
    return "it answers worse than its control" if judged and judged["verdict"] == "worse" else None


def headlines(report: Report) -> list[Headline]:
    """The tokens, the time, the money and the score, each beside the control's figure where there is one."""
    savings = [] if fault_of(report) else [_fewer_tokens(report), *_less_time(report)]
    if report.evaluation:
        main = report.evaluation["metrics"][0]
        basis = f"the control has {main['control']:.1f}; measured on {report.evaluation['data']}"
        name = re.sub(r"[\W_]+", " ", main["metric"]).strip()
        return [*savings, (f"{main['adapted']:.1f}", f"by {name}", basis)]
    # No model gets prose word for word, so that 0% would say nothing.
    if report.quality and (exact := report.quality.get("exact_match")) is not None and (exact or not savings):
        return [*savings, (f"{exact:.0%}", "exact match", f"measured on {report.quality['data']}")]
    return savings


def _saved(share: float, label: str, basis: str) -> Headline:
    label = label.replace("fewer", "more").replace("less", "more") if share < 0 else label
    return f"{abs(share):.{0 if abs(share) >= 0.01 else 1}%}", label, basis


def _fewer_tokens(report: Report) -> Headline:
    label = "fewer answer tokens" if "assistant" in report.tokens["fields"] else "fewer tokens"
    if report.evaluation and (pair := report.evaluation["generated_tokens"])["before"]:
        basis = f"{pair['after']:,} generated, for the control's {pair['before']:,}; measured on"
        return _saved(saving(pair), label, f"{basis} {report.evaluation['data']}")
    pair = report.written_tokens
    basis = f"{pair['after']:,} for the base's {pair['before']:,}; {report.tokens['basis']} on"
    return _saved(saving(pair), label, f"{basis} {report.tokens['data']}{report.interval}")


def _less_time(report: Report) -> list[Headline]:
    """As last measured, or else as forecast, or else as a relative cost."""
    for run in reversed(report.serving):
        before, after = run["control"]["seconds_per_request"], run["adapted"]["seconds_per_request"]
        if run["finished"] and run["time_saved"] and before and after:
            seconds = f"{figure(after['median'])} s a request, for the control's {figure(before['median'])}"
            basis = f"measured on {run['data']}, {serving_title(run)}"
            money = _less_money(run.get("money", {}), "estimated from that")
            return [_saved(run["time_saved"]["median"], "less time", f"{seconds}; {basis}"), *money]
    for row in report.forecast:
        if row["concurrency"] == USUAL_CONCURRENCY:
            seconds = f"{figure(row['seconds'])} s to an answer, for the base's {figure(row['control_seconds'])}"
            basis = f"estimated for one {gpu_name(report)}, with {row['concurrency']} requests at once"
            return [_saved(row["time_saved"] / 100, "less time", f"{seconds}; {basis}"), *_less_money(row, basis)]
    return [_saved(saving(report.cost["per_1000_requests"]), "less cost", f"estimated on {report.cost['data']}")]


def _less_money(money: Mapping[str, Any], basis: str) -> list[Headline]:
    if (saved := money.get("saved_per_month")) is None:
        return []
    label = "less a month" if saved >= 0 else "more a month"
    return [(figure(abs(saved)), label, f"the base would cost {figure(money['control_per_month'])}; {basis}")]


def example_lines(report: Report) -> dict[str, list[list[str]]]:
    """The example's tokens, before and after. A report of format 1 may hold the best tokens instead, one a line."""
    before, after = report.example["before"], report.example["after"]
    if report.example["from_user"] or report.example.get("is_whole_answer"):
        return {"before": [before], "after": [after]}
    ends = list(accumulate(map(len, after)))
    lines = groupby(zip(before, accumulate(map(len, before)), strict=True), lambda pair: bisect_left(ends, pair[1]))
    return {"before": [[token for token, _ in line] for _, line in lines], "after": [[token] for token in after]}


def example_caption(report: Report) -> str:
    if report.example["from_user"]:
        return "A text chosen by the model's author."
    if report.example.get("is_whole_answer"):
        return "Made up in the data's format. The words and numbers that no new token holds are stand-ins."
    return "Put together from the best new tokens, one a line. It is not from the data, and saves more than a real one."


def tables(report: Report) -> list[Table]:
    """Those that have something to say, the most useful first."""
    is_timed = any(run["finished"] and run["time_saved"] for run in report.serving)
    found = [
        *(evaluation_tables(report.evaluation) if report.evaluation else ()),
        *map(serving_table, report.serving),
        *([forecast_table(report)] if report.forecast and not (is_timed or fault_of(report)) else ()),
        _tokens(report),
        _cost(report),
        _quality(report),
        _size(report),
        _other_scripts(report),
        _sources(report),
    ]
    if report.curve["points"]:
        caption = "It gives up the least valuable tokens one by one, and leaves the head's cost out."
        found.append(Table("Saving against vocabulary size", f"{_basis(report.curve)} {caption}", plot="curve"))
    found += [_protected(report), _best_tokens(report)]
    # Without a control, the reader must be told that quality is unknown.
    kept_empty = () if report.evaluation else ("Quality",)
    return [table for table in found if table.rows or table.plot or table.title in kept_empty]


def _basis(section: sections.Figures) -> str:
    return f"{section['basis'].capitalize()} on {section['data']}."


def _change(name: str, pair: Mapping[str, Any]) -> list[str]:
    return [name, f"{pair['before']:,}", f"{pair['after']:,}", f"{saving(pair):.1%}"]


def _tokens(report: Report) -> Table:
    rows = [_change(ROLE_NAMES[name], pair) for name, pair in report.tokens["fields"].items()]
    rows.append(_change("All", report.tokens["total"]))
    return Table("Tokens", _basis(report.tokens), ["Role", "Before", "After", "Saved"], rows)


def _cost(report: Report) -> Table:
    cost = report.cost
    pair = cost["per_1000_requests"]
    on_system = cost["fixed_system_saving_per_1000_requests"]
    prices = ", ".join(f"{name} {price:g}" for name, price in cost["prices"].items() if price is not None)
    unit = "the price of one prompt token" if cost["prices"]["user"] == 1 else "the unit of the prices"
    unit = unit if "text" not in report.tokens["fields"] else "the price of one token"
    caption = f"{_basis(cost)} The unit is {unit}, and no money. Each token costs, by its role: {prices}, plain text 1."
    if cost["head_factor"] is None:
        caption += " The model's config was not at hand, so the smaller head is not counted."
    rows = [_change("All", pair)]
    if on_prompts := cost.get("learn_prompts_saving_per_1000_requests"):
        rows.append(_change("At best, with learn_prompts=True", {**pair, "after": pair["after"] - on_prompts}))
        caption += (
            " No token was learnt from the prompts. learn_prompts=True would fuse their fixed part, which then is in"
            " the tokenizer for all to read, and cannot be edited without harm. Prefix caching saves as much."
        )
    elif on_system is not None:
        without = {**pair, "after": pair["after"] + on_system}
        rows.append(_change("With no saving on the fixed part of the prompt", without))
        caption += " Prefix caching already makes a fixed system prompt and tool definitions cheap."
    return Table("Relative cost of 1,000 requests", caption, ["Counting", "Before", "After", "Saved"], rows)


def _quality(report: Report) -> Table:
    quality: Mapping[str, Any] | None = report.quality
    no_control = "No control was trained, so this report makes no claim of parity with a plain fine-tune."
    if has_control := report.evaluation or report.serving:
        no_control = "The other tables set its answers beside a control's."
    if not (quality and report.quality):
        return Table("Quality", no_control if has_control else f"Not measured. {no_control}")
    rows = [[label, f"{quality[name]:.1%}"] for name, label in _SHARES.items() if quality.get(name) is not None]
    rows += [[Quoted(key), f"{share:.1%}"] for key, share in quality.get("decisions", {}).items()]
    rows.append(["Bits per byte", f"{quality['bits_per_byte']:.3f}"])
    caption = f"{_basis(report.quality)} A key's figure is the share of answers that get it right. {no_control}"
    return Table("Quality", caption, ["Measure", "Result"], rows)


def _size(report: Report) -> Table:
    size = report.rows
    n_new = sum(size["new"].values())
    caption = f"Vocabulary: {_basis(size).lower()} {size['kept']:,} are the base's and {n_new:,} are new."
    if (n_bytes := size["after"] - size["kept"] - n_new) > 0:
        caption += f" The other {n_bytes:,} are single bytes that the base lacked."
    rows = [_change("Tokens in the vocabulary", size)]
    if report.parameters:
        caption += f" Parameters: {_basis(report.parameters).lower()}"
        rows.append(_change("Parameters", report.parameters))
    rows = [row for row in rows if row[-1].lstrip("-") != "0.0%"]
    return Table("Size", caption, ["Count", "Before", "After", "Saved"], rows)


def _other_scripts(report: Report) -> Table:
    growth = report.tokens.get("other_scripts", {})
    rows = [[name, f"{ratio:.2f}"] for name, ratio in growth.items() if ratio > 1]
    caption = "Measured on one short, made-up request in each. Pruning lengthens scripts that the data lacks."
    return Table("Other scripts", caption, ["Script", "Tokens, as a multiple of the base's"], rows)


def _sources(report: Report) -> Table:
    # An earlier release's report lacks the later sources.
    points = dict.fromkeys(SOURCES, 0.0) | report.sources["points"]
    n_new = report.rows["new"]
    rows = [
        [label, f"{n_new[name]:,}" if name in n_new else "", f"{points[name]:.1%}"]
        for name, label in SOURCES.items()
        if points[name] or n_new.get(name)
    ]
    if rows:
        rows.append(["All", f"{sum(n_new.values()):,}", f"{sum(points.values()):.1%}"])
    header = ["Source", "New tokens", "Cost saved"]
    return Table("Where the saving comes from", _basis(report.sources), header, rows, "sources" if rows else "")


def _protected(report: Report) -> Table:
    rows = [[Quoted(found["key"]), found["kind"], found["reason"]] for found in report.protected["keys"]]
    caption = (
        f"{_basis(report.protected)} A decision is one token, a copy is left as the base splits it, and structure "
        "and free text may fuse."
    )
    return Table("What was protected", caption, ["Key", "Kind", "Why"], rows)


def _best_tokens(report: Report) -> Table:
    rows = [
        [Quoted(token.text), token.kind, f"{token.uses:,}", f"{token.gain:,.0f}"]
        for token in report.new_tokens[:_N_TOKENS_SHOWN]
    ]
    caption = f"Uses are measured, and the cost saved is estimated, on {report.protected['data']}."
    caption += " A built folder lists them all, in vocabx_tokens.tsv."
    caption = f"{len(rows):,} of {len(report.new_tokens):,}. {caption}"
    return Table("The best new tokens", caption, ["Token", "Kind", "Uses", "Cost saved"], rows)
