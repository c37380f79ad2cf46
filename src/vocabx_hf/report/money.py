"""What a saving of time is worth."""

from __future__ import annotations

from dataclasses import dataclass

from vocabx_hf.report.sections import Money

DAYS_A_MONTH = 30


@dataclass(frozen=True)
class Tariff:
    price_per_hour: float | None = None
    requests_per_day: int | None = None
    training_hours: float | None = None

    def money(self, control_seconds: float, share_saved: float) -> Money | None:
        """From the control's time for one request. The hardware is taken to be paid for only while it works.

        >>> money = Tariff(2.0, 36_000, training_hours=3).money(0.5, 0.6)
        >>> money["control_per_month"], money["saved_per_month"], money["payback_days"]
        (300.0, 180.0, 1.0)
        """
        if not (self.price_per_hour and self.requests_per_day):
            return None
        per_day = self.requests_per_day * control_seconds / 3600 * self.price_per_hour
        saved = per_day * share_saved
        training = None if self.training_hours is None else self.training_hours * self.price_per_hour
        return {
            "requests_per_day": self.requests_per_day,
            "control_per_month": rounded(per_day * DAYS_A_MONTH),
            "saved_per_month": rounded(saved * DAYS_A_MONTH),
            "training_cost": None if training is None else rounded(training),
            "payback_days": rounded(training / saved) if training is not None and saved > 0 else None,
        }


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
