"""Stored results, one file each, and whether today's code produced them."""

import hashlib
import json
import platform
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

# The results that the docs show.
RESULTS = Path(__file__).parent / "results"
# A result records the versions of these.
LIBRARIES = ("torch", "transformers", "trl", "tokenizers")


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@cache
def current_code():
    """A digest of the source of the `vocabx_hf` that this process imports."""
    package = Path(find_spec("vocabx_hf").origin).parent
    return digest([path.read_text(encoding="utf-8") for path in sorted(package.rglob("*.py"))])


def write_json(path, value):
    """A kill leaves the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(value, indent=1) + "\n")
    draft.replace(path)


def read_json(path):
    return json.loads(path.read_text())


@dataclass(frozen=True)
class Result:
    values: dict
    code: str
    """The digest of the package that produced it, or the commit."""
    machine: str | None = None

    @property
    def is_current(self):
        return self.code == current_code()


def load_results(folder):
    """One experiment's results, by job."""
    stored = {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}
    return {name: Result(each["values"], each["code"], each.get("machine")) for name, each in stored.items()}


def save_result(folder, name, values):
    versions = {library: version(library) for library in LIBRARIES if find_spec(library)}
    stored = {"code": current_code(), "machine": _machine(), "versions": versions, "values": values}
    write_json(folder / f"{name}.json", stored)


def _machine():
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
