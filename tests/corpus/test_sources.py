import gzip
import json
from datetime import datetime

import openpyxl
import pyarrow
import pytest
import toys
from datasets import Dataset, DatasetDict, Features, Json, List
from pyarrow import feather

from vocabx_hf import VocabXError
from vocabx_hf.corpus.reading.sources import Source

ROWS = [
    {"prompt": "Café, s'il vous plaît;\nmerci", "completion": "007"},
    {"prompt": 'Say "null"', "completion": "null"},
    {"prompt": "2024-01-02", "completion": "NA"},
]
CSV = 'prompt,completion\n"Café, s\'il vous plaît;\nmerci",007\n"Say ""null""",null\n2024-01-02,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEMICOLONS = CSV.replace("t,c", "t;c").replace('",', '";').replace(",NA", ";NA")
ZSTD = pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)

FILES = {
    "a.csv": CSV.encode(),
    "bom_crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16_without_bom.csv": CSV.encode("utf-16-le"),
    "windows.csv": SEMICOLONS.encode("utf-8-sig"),
    "titled.csv": ("Export, March\n\n" + CSV.replace("prompt,completion", "Prompt,completion ") + ",\n\n").encode(),
    "tabs.tsv": SEMICOLONS.replace("t;c", "t\tc").replace('";', '"\t').replace(";NA", "\tNA").encode(),
    "a.jsonl": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": ZSTD,
    "frames.jsonl.zst": b"".join(
        pyarrow.compress(line, "zstd", asbytes=True) for line in JSONL.encode().splitlines(True)
    ),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2).encode(),
    "splits.json": json.dumps({"test": [{"text": "no"}], "train": ROWS}).encode(),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.json": json.dumps(ROWS, indent=2).encode(),
}


def read(path, content, **keywords):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return toys.rows_of(Source(str(path), **keywords))


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_clean_rows(name, tmp_path):
    assert read(tmp_path / name, FILES[name]) == ROWS


def test_folders_globs_and_saved_data_sets(tmp_path):
    (tmp_path / "parts").mkdir()
    Dataset.from_list(ROWS[:1]).to_parquet(tmp_path / "parts" / "1.parquet")
    (tmp_path / "parts" / "2.json").write_text(json.dumps(ROWS[1:]))
    DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    for name in ("parts", "parts/*", "saved"):
        assert toys.rows_of(Source(str(tmp_path / name))) == ROWS


def test_sharegpt_alpaca_and_named_columns(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]}
    sharegpt = {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]}
    for row in (sharegpt, {"instruction": "Add", "input": "1 2", "output": "3"}):
        assert read(tmp_path / "a.jsonl", json.dumps(row)) == [chat]
    columns = {"prompt": "q", "completion": "a"}
    assert read(tmp_path / "a.csv", "id,q,a\n1,Hi,Ho\n", columns=columns) == [{"prompt": "Hi", "completion": "Ho"}]


def test_keys_missing_from_a_tool_call_are_not_filled_with_nulls(tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: "x"}}} for key in "ab"]
    rows = [{"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert toys.rows_of(Source(str(tmp_path / "a.parquet"))) == rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a', "not valid JSON"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "'robot' is not a known role"),
        ('{"prompt": "a", "completion": " "}', "answer is empty"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(4),
)
def test_a_bad_row_is_reported_with_its_line_or_counted(line, message, tmp_path):
    with pytest.raises(VocabXError, match=f"a.jsonl, line 5: .*{message}"):
        read(tmp_path / "a.jsonl", f"{JSONL}\n{line}\n")
    source = Source(str(tmp_path / "a.jsonl"), skip_bad_rows=True)
    assert (toys.rows_of(source), source.n_skipped) == (ROWS, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,a\n1,2\n", "--prompt-column"),
        ("a.csv", "prompt,completion\none, two,three\n", "line 2: It has 3 cells"),
        ("a.csv", 'prompt,completion\n"open,1\nb,2\n', "line 2: Its quoting"),
        ("a.csv", "text\né\n".encode() + b"\xe9\n", "--encoding"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.xls", "", "no known format"),
        ("a.xlsx", "", "not a whole workbook"),
        ("a.arrow", "ARROW1", "cannot be read"),
        ("a.jsonl.zst", ZSTD[:-9], "cannot be read"),
        ("a.json", '{"a": [{}], "b": [{}]}', "several lists"),
        ("a.json", '{"prompt": ["a", "b"], "completion": ["c", "d"]}', "one example a line"),
    ],
)
def test_a_file_that_cannot_be_trusted_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(VocabXError, match=message):
        read(tmp_path / name, content)


def test_a_folder_of_splits_gives_only_the_one_asked_for(tmp_path):
    (tmp_path / ".old").mkdir()
    for name in ("train-1", "train-2", "test", ".old/train"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert toys.rows_of(Source(str(tmp_path))) == [{"text": "train-1"}, {"text": "train-2"}]
    assert toys.rows_of(Source(str(tmp_path), split="test")) == [{"text": "test"}]
    with pytest.raises(VocabXError, match="no 'dev'"):
        Source(str(tmp_path), split="dev")


def test_a_hub_id_is_loaded_with_its_config_and_split(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda name, config, split: [{"text": f"{name} {config} {split}"}])
    assert toys.rows_of(Source("owner/name", config="pt", split="dev")) == [{"text": "owner/name pt dev"}]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Ačiū, labai gražu", "cp1257"), ("שלום עולם", "cp1255"), ("今天天氣很好", "big5")]
)
@pytest.mark.parametrize("n_plain_lines", [0, 50_000])
def test_a_code_page_is_never_guessed_however_late_it_shows(text, encoding, n_plain_lines, tmp_path):
    content = ("plain\n" * n_plain_lines + text).encode(encoding)
    with pytest.raises(VocabXError, match="--encoding"):
        read(tmp_path / "a.txt", content)
    assert read(tmp_path / "a.txt", content, encoding=encoding)[-1] == {"text": text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_is_read_in_any_of_its_forms(encoding, tmp_path):
    assert read(tmp_path / "a.jsonl", JSONL.encode(encoding)) == ROWS


def test_records_in_a_text_file_are_pointed_out(tmp_path, caplog):
    assert len(read(tmp_path / "a.txt", JSONL)) == len(ROWS)
    assert ".jsonl" in caplog.text


def test_a_named_encoding_is_obeyed_and_a_wrong_one_is_an_error(tmp_path):
    assert read(tmp_path / "a.txt", "да".encode("koi8-r"), encoding="koi8-r") == [{"text": "да"}]
    for encoding in ("utf-8", "no-such-encoding"):
        with pytest.raises(VocabXError, match="--encoding"):
            read(tmp_path / "a.txt", "да".encode("koi8-r"), encoding=encoding)


def test_arrow_files_of_both_kinds_and_json_columns(tmp_path):
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    for name in ("saved/*.arrow", "a.arrow"):
        assert toys.rows_of(Source(str(tmp_path / name))) == ROWS
    call = {"type": "function", "function": {"name": "f", "arguments": {"meant": None}}}
    rows = [
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]}
    ]
    typed = Dataset.from_list(rows, Features(messages=List(Json())))
    typed.to_parquet(tmp_path / "a.parquet")
    typed.save_to_disk(tmp_path / "typed")
    assert toys.rows_of(Source(str(tmp_path / "a.parquet"))) == toys.rows_of(Source(str(tmp_path / "typed"))) == rows


def test_an_answer_that_is_an_object_is_refused_where_arrow_may_have_changed_it(tmp_path):
    Dataset.from_list([{"prompt": "?", "completion": {key: 1}} for key in "ab"]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(VocabXError, match="row 1: `completion` holds an object with nulls"):
        toys.rows_of(Source(str(tmp_path / "a.parquet")))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_gives_its_cells_as_they_show(tmp_path, caplog):
    path = tmp_path / "a.xlsx"
    rows = [
        ["Export"],
        [],
        [None, "Prompt", "completion"],
        [None, datetime(2024, 1, 2), 7],
        [],
        [None, 0.1 + 0.2, 0.25],
    ]
    book = workbook(path, Notes=[["Made in March"]], Train=rows, Test=[["text"], ["no"]])
    book["Train"]["C4"].number_format, book["Train"]["C6"].number_format = "000", "0.0%"
    book.save(path)
    assert toys.rows_of(Source(str(path))) == [
        {"prompt": "2024-01-02", "completion": "007"},
        {"prompt": "0.3", "completion": "25.0%"},
    ]
    assert "['Notes', 'Test']" in caplog.text
    assert toys.rows_of(Source(str(path), split="test")) == [{"text": "no"}]


@pytest.mark.parametrize(("cell", "message"), [("#N/A", "the error #N/A"), ("=A1&B1", "a formula")])
def test_a_workbooks_cell_without_a_value_is_an_error_where_it_is_read(cell, message, tmp_path):
    workbook(tmp_path / "a.xlsx", Data=[["prompt", "completion", "check"], ["a", "b", cell], [cell, "b"]])
    with pytest.raises(VocabXError, match=f"sheet 'Data', row 3: `prompt` holds {message}"):
        toys.rows_of(Source(str(tmp_path / "a.xlsx")))


def test_quotes_in_a_tab_separated_file_that_quotes_nothing_are_text(tmp_path):
    prompts = ['"Best film ever', "Dull", 'He is 6 feet 2"', '"Fine"']
    rows = read(tmp_path / "a.tsv", "prompt\tcompletion\n" + "".join(f"{prompt}\tyes\n" for prompt in prompts))
    assert [row["prompt"] for row in rows] == prompts


@pytest.mark.parametrize(
    ("names", "left_out"),
    [
        (["data.jsonl"], ["test.jsonl"]),
        (["sft_train.jsonl", "train/more.jsonl"], ["all.jsonl", "sft_dev.jsonl", "test/train-less.pdf", "val/a.jsonl"]),
        (["data.jsonl", "more.txt"], ["LICENSE.txt", "README.md", "dataset_info.json", "make.py", "scan.pdf"]),
        (["blood-test-results.txt", "holiday.txt", "train-timetable.txt"], []),
        (["wiki.train.txt"], ["wiki.test.txt"]),
        (["api.md", "guide/intro.rst", "tool.py"], ["logo.png", "requirements.txt"]),
    ],
)
def test_each_file_of_a_folder_is_read_or_named(names, left_out, tmp_path, caplog):
    for name in (*names, *left_out):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": name}) if name.endswith("jsonl") else name)
    assert [example.text for example in Source(str(tmp_path))] == names
    assert all(caplog.text.count(name) == 1 for name in left_out)
    assert bool(caplog.text) == bool(left_out)


def test_a_document_is_one_example_and_a_text_file_is_one_if_asked(tmp_path):
    page = "# API\n\nCall it.\n"
    assert read(tmp_path / "a.md", page) == read(tmp_path / "a.txt", page, whole_files=True) == [{"text": page}]


@pytest.mark.parametrize(("n_good", "is_suggested"), [(0, False), (4, False), (97, True)])
def test_skipping_is_suggested_only_when_few_examples_are_bad(n_good, is_suggested, tmp_path):
    with pytest.raises(VocabXError, match=f"line 1: .*3 of {3 + n_good} examples") as error:
        read(tmp_path / "a.jsonl", '{"q": 1}\n' * 3 + '{"text": "a"}\n' * n_good)
    assert ("--skip-bad-rows" in str(error.value)) == is_suggested


def test_skipping_every_example_is_an_error_that_gives_the_cause(tmp_path):
    with pytest.raises(VocabXError, match=r"None of the 2 .* line 1: .*no known shape"):
        read(tmp_path / "a.jsonl", '{"q": 1}\n' * 2, skip_bad_rows=True)
