"""Every experiment, by name. To add one, give its module an `EXPERIMENT` and list the module here."""

from importlib import import_module

NAMES = (
    "accuracy",
    "conditions",
    "system_prompt",
    "retraining",
    "ablations",
    "rates",
    "images",
    "front_ends",
    "quantised",
    "runtimes",
    "serving",
    "head",
    "compression",
    "methods",
    "speed",
)
EXPERIMENTS = {name: import_module(f"{__name__}.{name}").EXPERIMENT for name in NAMES}
