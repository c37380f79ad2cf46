"""A comparison's results, averaged over its seeds, as numbers and as a table's cells."""

from statistics import fmean

import numpy as np

from benchmarks.tables import NOT_MEASURED

# The ends of an interval then move by less than the tenth of a point that is shown.
N_RESAMPLES = 5_000


class Figures:
    """`results` holds a result for each seed. A figure that one of them lacks is None."""

    def __init__(self, results):
        self._controls = [result.values["control"] for result in results]
        self._adapted = [result.values["adapted"] for result in results]

    @property
    def scores(self):
        """The names of the scores. The first is the task's own."""
        return list(self._controls[0]["scores"])

    def n_tests(self, score):
        return len(self._controls[0]["by_example"][score].split())

    def pair(self, measure):
        """The control's mean and the adapted model's."""
        sides = [[_value(summary, measure) for summary in side] for side in (self._controls, self._adapted)]
        if any(None in values for values in sides):
            return None
        return tuple(map(fmean, sides))

    def difference(self, measure):
        pair = self.pair(measure)
        return pair[1] - pair[0] if pair else None

    def ratio(self, measure):
        pair = self.pair(measure)
        return pair[1] / pair[0] if pair and pair[0] else None

    @property
    def saving(self):
        """Percent fewer tokens generated than the control generates. Saying more cannot raise it."""
        ratio = self.ratio("tokens")
        return None if ratio is None else 100 * (1 - ratio)

    def interval(self, score):
        """The 95% interval of the difference, by a paired bootstrap over the examples."""
        differences = _by_example(self._adapted, score) - _by_example(self._controls, score)
        # The old generator gives the same numbers in every release of NumPy, and so the same page.
        resamples = np.random.RandomState(0).randint(len(differences), size=(N_RESAMPLES, len(differences)))
        return np.percentile(differences[resamples].mean(axis=1), (2.5, 97.5))

    def pair_cell(self, measure):
        pair = self.pair(measure)
        return "{:.1f} → {:.1f}".format(*pair) if pair else NOT_MEASURED

    def interval_cell(self, score):
        low, high = self.interval(score)
        return f"{self.difference(score):+.1f} ({low:+.1f} to {high:+.1f})"

    def score_cells(self):
        """For the columns `SCORE_HEADER`."""
        score = self.scores[0]
        return [f"{self.n_tests(score):,}", f"{score} {self.pair_cell(score)}", self.interval_cell(score)]

    def saving_cell(self):
        return NOT_MEASURED if self.saving is None else f"{self.saving:.1f}%"

    def time_cell(self):
        ratio = self.ratio("seconds")
        if ratio is None:
            return NOT_MEASURED
        was_resumed = any(summary.get("was_resumed") for summary in self._controls + self._adapted)
        return f"{ratio:.2f}×" + (", resumed" if was_resumed else "")


SCORE_HEADER = ["Tests", "Score", "Difference, 95% interval"]


def _value(summary, measure):
    return summary["scores"].get(measure, summary.get(measure))


def _by_example(summaries, score):
    return np.mean([np.array(summary["by_example"][score].split(), float) for summary in summaries], axis=0)
