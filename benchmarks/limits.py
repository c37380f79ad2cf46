"""How far an adapted model may fall behind its control. These are the project's own requirements."""

# Points of the task's score, and of chrF.
MAX_SCORE_DROP = 1.5
# Fewer tests than this cannot show so small a drop, and are allowed the next one.
FEW_TESTS = 500
MAX_SCORE_DROP_ON_FEW_TESTS = 3
# Points, in the share of answers that repeat a phrase or invent a value.
MAX_FAULT_RISE = 2
# Points, in the share of answers that do not stop. One of them holds up a whole batch.
MAX_RUNAWAY_RISE = 0.5
# Points, in the share of answers that a program cannot parse.
MAX_MALFORMED_RISE = 0.5
# Either way: shorter answers leave things out, and longer ones pad.
MAX_LENGTH_CHANGE = 0.07
# Training on greedy answers costs some variety.
MIN_VARIETY_RATIO = 0.7
# The whole run over the control's training.
MAX_TIME_RATIO = 2.3


def check_limits(figures, min_saving=None):
    """Whether each limit holds, by name. It is None for one whose figure was not measured."""
    checks = {}
    for score in figures.scores:
        max_drop = MAX_SCORE_DROP_ON_FEW_TESTS if figures.n_tests(score) < FEW_TESTS else MAX_SCORE_DROP
        checks[score] = is_within(figures.difference(score), low=-max_drop)
    checks["repeats"] = is_within(figures.difference("repeats"), high=MAX_FAULT_RISE)
    checks["invented"] = is_within(figures.difference("invented"), high=MAX_FAULT_RISE)
    checks["length"] = is_within(figures.ratio("length"), low=1 - MAX_LENGTH_CHANGE, high=1 + MAX_LENGTH_CHANGE)
    checks["variety"] = is_within(figures.ratio("variety"), low=MIN_VARIETY_RATIO)
    checks["runaways"] = is_within(figures.difference("runaways"), high=MAX_RUNAWAY_RISE)
    if figures.pair("malformed"):  # Only JSON can be.
        checks["malformed"] = is_within(figures.difference("malformed"), high=MAX_MALFORMED_RISE)
    checks["time"] = is_within(figures.ratio("seconds"), high=MAX_TIME_RATIO)
    if min_saving is not None:
        checks["saving"] = is_within(figures.saving, low=min_saving)
    return checks


def limits_cell(checks):
    missed = [name for name, holds in checks.items() if holds is False]
    if missed:
        return f"**misses {', '.join(missed)}**"
    return "those measured hold" if None in checks.values() else "all hold"


def is_within(value, low=float("-inf"), high=float("inf")):
    # Rounding keeps a figure that is exactly at its limit inside it.
    return None if value is None else low <= round(value, 6) <= high
