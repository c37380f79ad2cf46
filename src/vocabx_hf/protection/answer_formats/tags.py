"""`<tag>value</tag>`."""

from __future__ import annotations

from vocabx_hf.protection.answer_formats.interface import AnswerFormat
from vocabx_hf.protection.answer_formats.json_values import OBJECT_START


class Tag(AnswerFormat):
    pattern = rf"(?P<lead><(?P<key>[\w:=.-]{{1,64}}+)>\n?)(?![^<\n]*{OBJECT_START})(?P<value>[^<\n]++)(?=\n?</)"
    value_pattern = r"[^<\n]+(?=\n?</)"
    closing = "</"
    min_share = 0.02
