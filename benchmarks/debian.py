"""Make corpora from Debian's translated manuals and its Linux source.

    apt-get download debian-reference-{de,ja,zh-cn} manpages-{de,ja,ru,zh} linux-source-6.12
    for package in *.deb; do dpkg -x "$package" ROOT; done
    python benchmarks/debian.py ROOT CORPORA

A manual page is a row, as its roff source. The Debian Reference has a row for each section of its plain text.
A tenth of the rows is the test split. `manpages_de_masked` has its e-mail addresses masked, as the other corpora do.
The Linux corpora are the first 10 MB, 100 MB and 1 GB of one shuffle of files.
"""

import gzip
import hashlib
import json
import re
import sys
import tarfile
from itertools import accumulate, takewhile
from pathlib import Path

LINUX_SIZES = {"linux_10MB": 10**7, "linux_100MB": 10**8, "linux_1GB": 10**9}


def shuffled(texts):
    return sorted(set(texts), key=lambda text: hashlib.sha256(text.encode()).digest())


def write(folder, train, test):
    folder.mkdir(parents=True, exist_ok=True)
    for split, texts in (("train", train), ("test", test)):
        with gzip.open(folder / f"{split}.jsonl.gz", "wt", encoding="utf-8", compresslevel=1) as file:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def manuals(share):
    def read(path):
        return gzip.decompress(path.read_bytes()).decode(errors="replace")

    for language in ("de", "ja", "zh-cn"):
        text = read(share / "debian-reference" / f"debian-reference.{language}.txt.gz")
        yield f"reference_{language[:2]}", re.split(r"\n(?=\d+\.\d+\.)", text)
    for language in ("de", "ja", "ru", "zh_CN"):
        pages = (share / "man" / language).glob("*/*.gz")
        yield f"manpages_{language[:2]}", [read(page) for page in pages if not page.is_symlink()]


def linux(archive):
    """Every file below a megabyte, which leaves out the generated register maps."""
    with tarfile.open(archive) as files:
        for file in files:
            if file.isfile() and 0 < file.size < 10**6:
                yield files.extractfile(file).read().decode(errors="replace")


def main(root, corpora):
    for name, texts in manuals(Path(root, "usr/share")):
        texts = shuffled(filter(str.strip, texts))
        write(Path(corpora, name), texts[len(texts) // 10 :], texts[: len(texts) // 10])
        if name == "manpages_de":
            texts = [re.sub(r"[\w.+\\-]+@[\w\\-]+(\.[\w\\-]+)+", "[email]", text) for text in texts]
            write(Path(corpora, f"{name}_masked"), texts[len(texts) // 10 :], texts[: len(texts) // 10])
    texts = shuffled(filter(str.strip, linux(next(Path(root, "usr/src").glob("linux-source-*.tar.xz")))))
    test, rest = texts[:200], texts[200:]
    for name, size in LINUX_SIZES.items():
        n_files = len(list(takewhile(size.__ge__, accumulate(len(text.encode()) for text in rest))))
        write(Path(corpora, name), rest[:n_files], test)


if __name__ == "__main__":
    main(*sys.argv[1:])
