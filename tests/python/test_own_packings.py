"""Users' files of document lengths."""

import pytest

from tilesieve._lab.workloads.own_packings import read_packings


def read(tmp_path, text, warn=pytest.fail):
    (tmp_path / "documents").write_text(text)
    return read_packings(tmp_path / "documents", warn)


@pytest.mark.parametrize(
    "text",
    [
        "1200\n30\n500\n",
        "# from the loader\n1200, 30,\n500  # the last\n",
        "1200 30 0 500",
        "[1200, 30, 500]",
        '{"lengths": [1200, 30, 500]}',
        'name,Length\na,"1,200"\nb,30\nc,500\n',
        "length\n1200\n30\n500",
        "Lengths of the documents\nid;seq_len\n#1;1200\n#2;30\n#3;500\n",
        "#,num_tokens\n1,1200\n2,30\n3,500\n",
        "# document lengths in tokens\n1200 30\n500",
        "name,tokens\na,1200\nsum,30\nc,500\nTotal,1730",
        '{"num_tokens": 1200}\n\n{"num_tokens": 30}\n{"num_tokens": 500}\n',
        '[{"seq_len": 1200}, {"seq_len": 30}, {"seq_len": 500}]',
    ],
)
def test_a_users_lengths(tmp_path, text):
    (packing,) = read(tmp_path, text, warn=print)
    assert packing.lengths == (1200, 30, 500)


FLASHMASK = """Total length: 100, Document count range: (2, 3)
Sample 1, num_docs 2: [(5, 40), (7, 60)]# [0, 1]
Sample 2, num_docs 3: [(1, 10), (2, 20), (3, 70)]# [1, 0, 0]
"""


def test_flashmasks_packings(tmp_path):
    first, second = read(tmp_path, FLASHMASK)
    assert (first.lengths, first.prefixes, first.dropped) == ((40, 60), (5, 7), (False, True))
    assert second.lengths == (10, 20, 70)
    assert first.name != second.name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 tokens"),
        ("10\n-3\n", "line 2: a value is '-3'"),
        ("10\n1,200\n30\n", "line 2: '1,200' may be one length or two"),
        ("1,200\n3,400", "line 1: '1,200' may be one length or two"),
        ("16777216 1", "16777217 tokens"),
        ("length,prefix\n5,6\n", "a prefix of 6 in a document of 5"),
        ("size\n5\n", "call that column length"),
        ("5\nlength\n6\n", "line 1: numbers above the header"),
        ("length\n5\n-\n6\n", "line 3: a document has no length"),
        ("length\n5,,6\n", "3 cells under 1 headings"),
        ("name,length\na,5\nsum,7\n", "line 3 may be a total or a document"),
        ('{"lengths": [1], "lengths": [2]}', "lengths appears twice"),
        ('{"length": 1}\n{"length": null}', "line 2: length is 'None'"),
        ("[1, [2]]", "documents stand beside whole packings"),
        ('{"sizes": [1]}', "expected lengths"),
        (FLASHMASK.replace("60", "61"), "line 2: the lengths add up to 101, not to 100"),
        (FLASHMASK[:-20], "line 3: expected 3 .prefix, length. pairs"),
    ],
)
def test_bad_packings_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, warn=print)


@pytest.mark.parametrize(
    "text",
    [
        "length,prefixes,dropped\n1200,100,True\n30,5,FALSE\n",
        "# seq_len prefix drop\n1200 100 1\n30 5 0\n",
        '{"lengths": [1200, 30], "prefixes": [100, 5], "dropped": [true, false]}',
        '{"length": 1200, "prefix": 100, "dropped": true}\n{"length": 30, "prefix": 5, "drop": 0}',
        "Sample 1, num_docs 2: [(100, 1200), (5, 30)]# [True, False]",
    ],
)
def test_prefixes_and_flags(tmp_path, text):
    (packing,) = read(tmp_path, text)
    assert (packing.prefixes, packing.dropped) == ((100, 5), (True, False))


def test_a_histogram_is_spread_out(tmp_path):
    (packing,) = read(tmp_path, "length,count\n512,10\n1024,3\n")
    assert packing.lengths == (512,) * 10 + (1024,) * 3


@pytest.mark.parametrize("text", ["[1, 2]\n[3]\n", '{"lengths": [1, 2]}\n{"lengths": [3]}'])
def test_json_lines_of_packings(tmp_path, text):
    assert [packing.lengths for packing in read(tmp_path, text)] == [(1, 2), (3,)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("length,weight\n5,2\n", "columns are not read: weight"),
        ("seq_len,num_tokens\n8,5\n", "columns are not read: num_tokens"),
        ('{"length": 5, "id": "a"}', "keys are not read: id"),
        ("name,length\na,5\n#b,7\n", "line 3 is taken for a comment"),
        ("1200 10\n30 5\n", "add a header"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, text, named):
    warnings = []
    read(tmp_path, text, warnings.append)
    assert named in warnings[-1]
