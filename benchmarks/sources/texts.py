"""The corpora of plain text, a document a row."""

import html
import re
from xml.etree import ElementTree

from benchmarks.sources.files import read_csv, read_text
from benchmarks.sources.splitting import hashed, split_by

LIBRARIES = {
    "click": "8.5.1",
    "fsspec": "2026.9.0",
    "jinja2": "3.1.6",
    "networkx": "3.6.1",
    "numba": "0.68.1",
    "pandas": "3.1.2",
    "pydantic": "2.14.4",
    "requests": "2.34.2",
    "rich": "15.0.0",
    "sympy": "1.14.0",
}
# In characters. The samples are about as large as the other corpora, and no library outweighs the rest.
SAMPLE_OF_PAPERS, SAMPLE_OF_LIBRARY = 20 * 10**6, 3 * 10**6
NOT_PROSE = {"table-wrap", "fig", "disp-formula", "inline-formula", "supplementary-material", "ref-list"}


def _row(*paragraphs):
    """With spacing reduced, and e-mail addresses and US social security numbers masked."""
    text = re.sub(r"[^\S\n]+", " ", "\n\n".join(filter(None, paragraphs)).replace("\ufffd", ""))
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r" ?\n ?", "\n", text))
    text = re.sub(r"\b[\w.+-]+@[\w-]+(\.[\w-]+)+", "[email]", text)
    return {"text": re.sub(r"\b\d{3}-\d{2}-\d{4}\b", "[number]", text).strip()}


def _sample(paths, read, n_characters):
    """Files in a fixed shuffled order, until they hold so much text. `read` gives None for one to leave out."""
    for path in sorted(paths, key=lambda path: hashed(path.parts[-3:])):
        row = read(path)
        if row:
            yield split_by(path.parts[-3:]), row
            n_characters -= len(row["text"])
        if n_characters <= 0:
            return


def contracts(source):
    for path in sorted(source.glob("data/CUAD_v1/full_contract_txt/*.txt")):
        company = path.name.split("_")[0].lower()
        yield split_by(company), _row(read_text(path))


def medical(source):
    return _sample(source.glob("annotations/xml_files/*.nxml"), _open_article, SAMPLE_OF_PAPERS)


def _open_article(path):
    """The title, the abstract and the body of an article under CC BY."""
    if not re.search(r"creativecommons\.org/licenses/by/", read_text(path)):
        return None
    article = ElementTree.parse(path)
    for element in article.iter():
        if element.tag in NOT_PROSE:
            element[:], element.text = [], None
    parts = [article.find(".//article-title"), *article.findall(".//abstract//p")]
    parts += [element for element in article.iterfind(".//body//*") if element.tag in ("title", "p")]
    return _row(*(" ".join("".join(part.itertext()).split()) for part in parts))


def science(source):
    papers = source.glob("data/Training-Set-2019/Task2/From-ScisummNet-2019/*/Reference_XML/*.xml")
    return _sample(papers, _paper, SAMPLE_OF_PAPERS)


def _paper(path):
    """The title, then each section's heading and sentences. A paper that was wrongly decoded is left out."""
    paragraphs = []
    for part in ElementTree.parse(path).getroot():
        heading = "Abstract" if part.tag == "ABSTRACT" else part.get("title")
        paragraphs += [heading, " ".join("".join(part.itertext()).split())]
    row = _row(*paragraphs)
    return None if "â€" in row["text"] else row


def news(source):
    splits = {"TRAIN": "train", "TEST": "test"}
    for path in sorted(source.glob("data/reut2-*.sgm")):
        for story in read_text(path).split("</REUTERS>"):
            found = re.search(r'LEWISSPLIT="(TRAIN|TEST)".*<TITLE>(.*)</TITLE>.*<BODY>(.*)</BODY>', story, re.DOTALL)
            if found:
                body = re.sub(r"(?i)\s*reuter\s*&#3;\s*$", "", found[3])
                paragraphs = [" ".join(each.split()) for each in html.unescape(body).split("\n    ")]
                yield splits[found[1]], _row(html.unescape(found[2]), "\n".join(paragraphs))


def news_open(source):
    for year in (2019, 2020):
        for row in read_csv(source / f"data/wikinews_{year}.csv"):
            yield split_by(row["url"]), _row(row["title"], row["text"])


def python_code(source):
    for library in LIBRARIES:
        paths = [path for path in (source / library).rglob("*.py") if "tests" not in path.relative_to(source).parts]
        yield from _sample(paths, _module, SAMPLE_OF_LIBRARY)


def _module(path):
    text = read_text(path)
    is_generated = re.search(r"(?i)auto-?generated", text[:1000])
    return {"text": text} if 500 <= len(text) <= 100_000 and not is_generated else None
