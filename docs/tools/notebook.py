"""Write examples/tutorial.ipynb from docs/tutorial.md. `make notebook` runs this.

A `python` or `sh` block becomes a cell, and a `text` block right after it becomes that cell's output. Any other block,
such as the `bash` one that starts a server, stays in the text.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "tutorial.md"
NOTEBOOK = ROOT / "examples" / "tutorial.ipynb"
CELL = re.compile(r"(?ms)^```(?P<language>python|sh)\n(?P<code>.*?)\n```\n(?:\n```text\n(?P<output>.*?)^```\n)?")


def notebook_of(page):
    cells = []
    position = 0
    for block in CELL.finditer(page):
        cells += [text_cell(page[position : block.start()]), code_cell(**block.groupdict())]
        position = block.end()
    cells.append(text_cell(page[position:]))
    return {
        "cells": [cell for cell in cells if cell["source"]],
        "metadata": {
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "language_info": {"name": "python"},
        },
        "nbformat": 4,
        "nbformat_minor": 4,
    }


def text_cell(text):
    text = re.sub(r"\]\((?!https?:|#|\.\./)", "](../docs/", text.strip())
    return {"cell_type": "markdown", "metadata": {}, "source": text.splitlines(keepends=True)}


def code_cell(language, code, output):
    lines = code.splitlines(keepends=True)
    printed = [{"name": "stdout", "output_type": "stream", "text": output.splitlines(keepends=True)}] if output else []
    return {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {},
        "outputs": printed,
        "source": [f"!{line}" for line in lines] if language == "sh" else lines,
    }


if __name__ == "__main__":
    notebook = notebook_of(PAGE.read_text(encoding="utf-8"))
    NOTEBOOK.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
