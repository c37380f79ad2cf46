"""Large corpora for timing: the first 10 MB, 100 MB and 1 GB of one shuffle of the Linux source's files."""

import gzip
import hashlib
import json
import tarfile
from itertools import accumulate

SIZES = {"linux_10MB": 10**7, "linux_100MB": 10**8, "linux_1GB": 10**9}
# Larger files are generated maps of registers.
MAX_FILE_BYTES = 10**6
# The three corpora share these.
N_TEST_FILES = 200


def make_corpora(archive, corpora):
    texts = sorted(set(_texts(archive)), key=lambda text: hashlib.sha256(text.encode()).digest())
    test = texts[:N_TEST_FILES]
    rest = texts[N_TEST_FILES:]
    running_totals = list(accumulate(len(text.encode()) for text in rest))
    for name, size in SIZES.items():
        n_files = sum(total <= size for total in running_totals)
        _write(corpora / name / "train.jsonl.gz", rest[:n_files])
        _write(corpora / name / "test.jsonl.gz", test)


def _texts(archive):
    with tarfile.open(archive) as files:
        for file in files:
            if file.isfile() and file.size < MAX_FILE_BYTES:
                text = files.extractfile(file).read().decode(errors="replace")
                if text.strip():
                    yield text


def _write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wt", encoding="utf-8", compresslevel=1) as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
