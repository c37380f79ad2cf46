"""Deduplicate, shuffle, split and write a corpus, the same way on any machine."""

import gzip
import hashlib
import json


def hashed(value):
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest(), "big")


def split_by(group):
    """Where a source has no split: a tenth of the groups are for testing, each with all of its rows."""
    return "test" if hashed(group) % 10 == 0 else "train"


def write(folder, pairs):
    """The number of rows in each split. Of rows that differ only in case and spacing, the first is kept."""
    distinct = {}
    for split, row in pairs:
        distinct.setdefault("".join(json.dumps(row).lower().split()), (split, row))

    folder.mkdir(parents=True, exist_ok=True)
    n_rows = {}
    for name in ("train", "test"):
        rows = sorted((row for split, row in distinct.values() if split == name), key=hashed)
        with gzip.open(folder / f"{name}.jsonl.gz", "wt", encoding="utf-8", compresslevel=1) as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        n_rows[name] = len(rows)
    return n_rows
