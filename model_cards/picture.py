"""Draw a held-out answer of the demo in the base's tokens and in an adapted folder's, as SVG.

python model_cards/picture.py DIR
"""

import sys
from html import escape

from transformers import AutoTokenizer

from vocabx_hf.cli.demo import MODEL, signature_examples
from vocabx_hf.tokenizer.checks import split_text

COLOURS = ("#cfe3fa", "#fde3b8", "#d3efd0", "#f3d4ec")
CELL, LINE, MARGIN, WIDTH = 8.4, 24, 12, 780


def shapes(tokens_by_name):
    """Each shape, and how far down it reaches."""
    y = 0
    for name, tokens in tokens_by_name.items():
        y += 1.3 * LINE
        yield f'<text x="{MARGIN}" y="{y:.0f}" font-weight="bold">{name}: {len(tokens)} tokens</text>', y
        x, y = MARGIN, y + LINE
        for i, token in enumerate(tokens):
            width = CELL * len(token)
            if x + width > WIDTH - MARGIN:
                x, y = MARGIN, y + LINE
            box = f'<rect x="{x:.1f}" y="{y - 15:.0f}" width="{width:.1f}" height="21" fill="{COLOURS[i % 4]}"/>'
            yield f'{box}<text x="{x:.1f}" y="{y:.0f}" textLength="{width:.1f}">{escape(token)}</text>', y
            x += width


def main(folder):
    answer = signature_examples()[0]["messages"][-1]["content"]
    sources = {"Before": MODEL, "After": folder}
    tokens = {name: split_text(AutoTokenizer.from_pretrained(source), answer) for name, source in sources.items()}
    drawn, depths = zip(*shapes(tokens), strict=True)
    size = f'width="{WIDTH}" height="{depths[-1] + 1.5 * MARGIN:.0f}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">')
    print(f'<rect {size} fill="white"/>', *(shape.replace("> ", ">\u00a0") for shape in drawn), "</svg>", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
