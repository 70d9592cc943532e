"""Reading text and tables as people save them, and writing without loss."""

import csv
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilesieve._lab.files import MAX_INPUT_BYTES, read_json, read_text, write_atomically
from tilesieve._lab.tables import format_csv, parse_table, whole_number


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "text"
    path.write_bytes(f"café\u00a01{line_end}2".encode(encoding))
    assert read_text(path) == "café 1\n2"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PK\x03\x04", "save it as CSV"), (b"\x7fELF\0\0\0\1", "binary"), (b"{\n,", "line 2")],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_json(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "7",
        "12",
        "# Länge\nMüller;1\u2019934\n",
        "[[],{}]--||",
        "±;°;§\n1;2;3\n",
        "€;°\n",
        "# coding: cp1252 é\n",
    ],
)
def test_a_short_text_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "text") == text


def test_pasted_text_loses_its_fence_and_colours_but_keeps_its_lines(tmp_path):
    (tmp_path / "pasted").write_text("```csv\n\x1b[1;32msize\x1b[0m\n```\n")
    assert read_text(tmp_path / "pasted") == "\nsize\n\n"


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_INPUT_BYTES + 1)
    with pytest.raises(ValueError, match="256 MB"):
        read_text(tmp_path / "huge")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("disk full")

    write_atomically(tmp_path / "new" / "file", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        write_atomically(tmp_path / "new" / "file", "new")
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == ["old"]


def test_a_write_goes_through_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "file").touch(0o640)
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", "text")
    assert (tmp_path / "file").read_text() == "text"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def rows_of(text):
    rows = parse_table(text, Path("t.csv"), ["size", "time_ms"])
    return [(row.integer("size"), row.number("time_ms")) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "size,time_ms\n4096,1.234\n16,0.5\n",
        "Results, Monday\n\nTime (ms);note;SIZE\n1,234;;4.096\n;;\n0,5;a;16\n",
        'sep=,\n"size","time_ms",\n"4,096",1.234,\nsize,time_ms,\n16.0,5E-01,\n',
        "size  \t time_ms\n# warm\n4 096 \t 1.234\n16\t.5",
        "| size | time_ms |\n|---|--:|\n| 4096 | 1.234 |\n| 16 | 0.5 |\n",
        "name,size,time_ms\na,4096,1.234\nb,16,0.5\nTotal,4112,1.734",
        "  size  time_ms\n  4096    1.234\n    16      0.5\n",
    ],
)
def test_tables_read_the_same_however_they_were_saved(text):
    assert rows_of(text) == [(4096, 1.234), (16, 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size;time_ms\n1;1,234\n", "line 2: time_ms is '1,234', which may be 1234 or 1.234"),
        ("size,time_ms\n1,2\n1,2,5\n", "line 3: 3 cells under 2 headings"),
        ("size,time_ms\n\n1.5,2\n", "line 3: size is '1.5'; expected a whole number"),
        ("size,time_ms\n1\n", "line 2: time_ms is ''; expected a number"),
        ("size,time\n1,2\n", "the nearest lacks time_ms"),
        ("size,size,time_ms\n", "size appears twice"),
    ],
)
def test_a_bad_table_names_the_line_and_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        rows_of(text)


def test_an_ambiguous_whole_number_is_not_guessed():
    with pytest.raises(ValueError, match="may be 1 or 1000"):
        whole_number("1.000", "size")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("=+-@'\",;a1#", max_size=8))
def test_text_in_a_csv_stays_text(text):
    written = format_csv(["key", "note"], [{"key": 1, "note": text}])
    assert not list(csv.reader(written.splitlines()))[1][1].startswith(tuple("=+-@"))
    assert parse_table(written, Path(), ["key", "note"])[0].text("note") == text
