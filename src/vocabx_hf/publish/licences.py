"""Pass the base's licence on with what is made from it, as most licences demand."""

from pathlib import Path

from vocabx_hf.tokenizer.loading import repo_folder

_NAMES = [
    stem + suffix
    for stem in ("LICENSE", "LICENCE", "License", "LICENSE-MODEL", "NOTICE", "Notice", "USE_POLICY", "USAGE_POLICY")
    for suffix in ("", ".txt", ".md")
]
LICENCE_FILES = (*_NAMES, *(f"BASE_{name}" for name in _NAMES))


def copy_licences(base: str, draft: Path, output: Path) -> None:
    """Copy them into `draft`. Where the user has a file of the same name in `output`, the base's gets a prefix."""
    source = repo_folder(base, LICENCE_FILES)
    for path in sorted(source.iterdir(), reverse=True) if source else ():
        if path.name in LICENCE_FILES and path.is_file():
            users = output / path.name
            differs = users.is_file() and users.read_bytes() != path.read_bytes()
            name = f"BASE_{path.name.removeprefix('BASE_')}" if differs else path.name
            (draft / name).write_bytes(path.read_bytes())
