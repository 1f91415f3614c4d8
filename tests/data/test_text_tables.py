import csv
import json

import pytest

from onnxmpq import InputError
from onnxmpq.data.texts import read_texts

TEXTS = ["Slow, long and dull", '"Fine" is the word; no more', 'It is 5" too long', "Where is my parcel?"]
PAIRS = [("what is it", "It is a thing, and a\tgood one"), ('who said "no"', "The first line\nand the second")]
KINDS = ["complaint", "question", "complaint", "question"]


def read(tmp_path, name, content):
    with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
        if isinstance(content, str):
            file.write(content)
        else:
            csv.writer(file, delimiter="," if name.endswith(".csv") else "\t").writerows(content)
    return read_texts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", [("message", "category"), *zip(TEXTS, KINDS, strict=True)]),
        ("a.csv", [("utterance", "intent"), *zip(TEXTS, KINDS, strict=True)]),
        ("a.csv", [*zip(TEXTS, KINDS, strict=True)]),
        ("a.csv", [("", "0"), *enumerate(TEXTS)]),  # pandas, with its index
        ("a.csv", [("", "body"), *enumerate(TEXTS)]),
        ("a.csv", [(text,) for text in TEXTS]),
        (
            "a.csv",
            "\n".join(["Text", *TEXTS]).replace('"Fine" is the word; no more', '"""Fine"" is the word; no more"'),
        ),
        ("a.csv", [("My reviews",), (), ("title", "text"), *(("a title of sorts", text) for text in TEXTS)]),
        ("a.tsv", "".join(f"{text}\t{kind}\n" for text, kind in zip(TEXTS, KINDS, strict=True))),
        ("a.tsv", "\n".join(TEXTS)),
        ("a.tsv", "\n".join(["My reviews", "", "text", *TEXTS])),
        ("a.tsv", [*zip(TEXTS, [1, "n/a", 0, 1], strict=True)]),
    ],
)
def test_the_column_of_text_is_read_whole(tmp_path, name, content):
    assert read(tmp_path, name, content).texts == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", [("query", "passage"), *PAIRS]),
        ("a.tsv", PAIRS),
        ("a.csv", [("Passage", "score", "Query"), *((b, 1, a) for a, b in PAIRS)]),
        ("a.csv", [("id", "left", "right"), *((f"q{i}", *pair) for i, pair in enumerate(PAIRS))]),
        ("a.jsonl", "\n".join(json.dumps({"text_pair": b, "text": a}) for a, b in PAIRS)),
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS))),
    ],
)
def test_pairs_are_read_as_pairs(tmp_path, name, content):
    assert read(tmp_path, name, content).texts == PAIRS


def test_a_text_file_with_a_tab_in_every_line_is_a_table(tmp_path):
    assert read(tmp_path, "a.txt", "query\tpassage\na\tb\n").texts == [("a", "b")]


def test_what_was_read_and_what_was_left_out_is_said(tmp_path):
    assert read(tmp_path, "a.csv", "title,text\na,b").notes == [
        "Texts were read from column 'text' of a.csv. Left out: column 'title'."
    ]
    assert read(tmp_path, "a.jsonl", '{"query": "a", "passage": "b", "title": "c"}').notes == [
        "Pairs of texts were read from 'query' and 'passage' of a.jsonl. Left out: 'title'."
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "A fine film\nSlow, long and dull\nNot for me\n", "line 2, splits at its commas"),
        ("a.csv", "Slow, long and dull\nQuick, short and fun\n", "line 1: the text may be in column 1"),
        ("a.csv", "It is slow, long and dull\nIt is quick, short and fun\n", "the first line 'text'"),
        ("a.csv", "text,label\nfine,1\nSlow, long and dull,0\n", "line 3, splits"),
        ("a.csv", 'text,label\n"fine,1\ndull,0\n', "line 2: a cell opens with a quotation mark"),
        ("a.csv", 'text,label\n"fine,1\n"slow, dull",0\n', "line 2: a cell opens with a quotation mark"),
        ("a.tsv", '"a fine film\t1\nlong by 5"\t0\n', "line 1: a quotation mark opens a cell"),
        ("a.tsv", "text\tlabel\na fine\nfilm\t1\n", "line 2, splits at its tabs"),
        ("a.tsv", "one two three\tfour five six\tseven eight nine\n", "may be in column 1.*column 3"),
        ("a.tsv", "query\tpassage\na\t\n", "line 2, has no text in column 'passage'"),
        ("a.tsv", "\t1\n\t0\n", "no column"),
        ("a.jsonl", '{"text": "a", "text_pair": ["b"]}', "line 1, has no text"),
    ],
)
def test_what_is_unclear_is_refused_by_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)
