"""MkDocs hooks. They fill in the reference, and add the files outside docs/ that the pages link to.

The pages are written to be read in the repository too, so their links name its files, and are rewritten for the site.
"""

import os
import re
import textwrap
from pathlib import Path

import griffe
import typer
from mkdocs.structure.files import File

import vocabx_hf
from vocabx_hf.cli import app

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
# The path of a relative link, without its anchor.
LINKED_PATH = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
# The site's text column holds about this many characters of code.
HELP_WIDTH = 90


def on_files(files, config):
    waiting = [ROOT / "README.md", *DOCS.glob("*.md")]
    seen = set()
    while waiting:
        path = waiting.pop()
        if path in seen or not path.is_file():  # MkDocs reports a broken link itself.
            continue
        seen.add(path)
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, site_path(path), abs_src_path=str(path)))
        if path.suffix == ".md":
            links = LINKED_PATH.findall(path.read_text(encoding="utf-8"))
            waiting += [(path.parent / link).resolve() for link in links]
    return files


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path).resolve()

    def for_the_site(link):
        target = (source.parent / link[0]).resolve()
        return Path(os.path.relpath(site_path(target), Path(page.file.src_uri).parent)).as_posix()

    markdown = LINKED_PATH.sub(for_the_site, markdown)
    for marker, generate in (("<!-- docstrings -->", python_reference), ("<!-- help -->", command_reference)):
        if marker in markdown:
            markdown = markdown.replace(marker, generate())
    return markdown


def site_path(path):
    if path == ROOT / "README.md":
        return "index.md"
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT).as_posix()


def python_reference():
    """The methods of `VocabXConfig` are for the package's own use."""
    sections = []
    for name in vocabx_hf.__all__:
        options = "\n    options: {members: false}" if name == "VocabXConfig" else ""
        sections.append(f"::: vocabx_hf.{name}{options}")
    return "\n\n".join(sections)


def command_reference():
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command, info_name=f"vocabx {name}", terminal_width=HELP_WIDTH)
        sections.append(f"### vocabx {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)


class ReadableDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Show a docstring's closing `Example:` or doctest as code. Markdown would run its lines together."""
        if not obj.docstring:
            return
        start = re.search(r"(?m)^Example:\n|^(?=>>> )", obj.docstring.value)
        if start:
            text, code = obj.docstring.value[: start.start()], obj.docstring.value[start.end() :]
            obj.docstring.value = f"{text}```python\n{textwrap.dedent(code)}\n```"
