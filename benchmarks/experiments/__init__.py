"""Every experiment, by name. To add one, give its module an `EXPERIMENT` and list it here."""

from benchmarks.experiments import accuracy, compression, longer_control, renamed_argument, sampling, system_prompt

_MODULES = (accuracy, sampling, longer_control, renamed_argument, system_prompt, compression)
EXPERIMENTS = {module.EXPERIMENT.name: module.EXPERIMENT for module in _MODULES}
