"""The sources' files, as Python values. A character that is not UTF-8 becomes U+FFFD."""

import csv
import io
import json


def read_text(path):
    return path.read_text(encoding="utf-8", errors="replace")


def read_json(path):
    return json.loads(read_text(path))


def read_jsonl(path):
    return [json.loads(line) for line in io.StringIO(read_text(path))]


def read_csv(path):
    return list(csv.DictReader(io.StringIO(read_text(path))))
