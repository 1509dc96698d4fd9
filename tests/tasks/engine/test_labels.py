"""Labelled data as people save it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from opgap.configs.metrics import Columns
from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.files import list_items
from opgap.tasks.engine.inputs.reading import read_samples
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature
from tests.models.cases import Apply

ROWS = [("a fine, warm film", "1"), ('he said "no"', "0"), ("dull; too long", "0")]
X, Y = torch.arange(24.0).reshape(6, 4), torch.tensor([0, 1, 2, 2, 1, 0])


def listed(path, **columns):
    items = list_items([path], Columns(**columns), [], has_labels=True)
    return [(item.name, str(item.label)) for item in items]


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", as_csv([("sentence", "label"), *ROWS])),
        (
            "excel.csv",
            "\ufeffsep=;\n" + as_csv([(" Review ", "Stars"), *ROWS, ("", "")], delimiter=";"),
        ),
        ("titled.csv", "Test set,\n\n" + as_csv([("label", "x"), *(it[::-1] for it in ROWS)])),
        ("pandas.csv", as_csv([("", "text", "y"), *((at, *it) for at, it in enumerate(ROWS))])),
        ("glue.tsv", "\n".join(map("\t".join, [("sentence", "label"), *ROWS]))),
        ("no header.tsv", "\n".join(map("\t".join, ROWS))),
        (
            "rows.jsonl",
            "\n".join(
                json.dumps({"idx": at, "text": text, "label": int(label)})
                for at, (text, label) in enumerate(ROWS)
            ),
        ),
    ],
)
def test_a_table_of_sentences(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert listed(tmp_path / name) == ROWS


@given(
    st.lists(st.from_regex(r"[a-z][a-z,;|\n\"' ]* [a-z]", fullmatch=True), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [(text, str(at % 2)) for at, text in enumerate(texts)]
    file.write_text(as_csv([("text", "label"), *rows], delimiter=delimiter), newline="")
    assert listed(file) == rows


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("title,body,label\na b,c d,1\n", "'title' or 'body'"),
        ("text,joy,fear\na b,0,1\n", "columns: {label: joy}"),
        ("text,label\na b,1\nc, d e,0\nf g,1\n", "line 3 has 3 cells"),
        ("text,label\na b,1\nc d,\n", "line 3 has no 'label'"),
        ("text,label\n", "no rows"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(tmp_path, content, words):
    (tmp_path / "dev.csv").write_text(content)
    with pytest.raises(InputError, match=words.replace("{", r"\{")):
        listed(tmp_path / "dev.csv")


def test_no_row_is_lost_to_a_quote_or_taken_for_a_header(tmp_path):
    rows = [('"so it begins', "good"), ("a b", "bad"), ('and ends"', "good")]
    (tmp_path / "dev.tsv").write_text("\n".join(map("\t".join, rows)))
    assert listed(tmp_path / "dev.tsv") == rows


def test_columns_settle_the_doubt_and_two_texts_make_a_pair(tmp_path):
    (tmp_path / "dev.csv").write_text("title,body,joy,fear\na b,c d,0,1\n")
    assert listed(tmp_path / "dev.csv", text=["Title", "body"], label="fear") == [
        ("a b | c d", "1")
    ]


def test_pictures_by_folder_by_table_and_inside_parquet(tmp_path):
    names = [("bee/1.png", "bee"), ("cat/2.png", "cat")]
    for name, _ in names:
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "labels.csv").write_text(as_csv([("image", "class"), *names]))
    images = [{"bytes": (tmp_path / name).read_bytes(), "path": name} for name, _ in names]
    pq.write_table(pa.table({"image": images, "label": ["bee", "cat"]}), tmp_path / "hub.parquet")
    for path in (tmp_path, tmp_path / "labels.csv", tmp_path / "hub.parquet"):
        assert listed(path) == names
        assert all(Image.open(it.file).size == (4, 4) for it in list_items([path], Columns(), []))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("named.npz", {"images": X.numpy(), "labels": Y.numpy()}),
        ("words.npz", {"input": X.numpy(), "y": np.array([str(it) for it in Y.tolist()])}),
        ("pair.pt", (X, Y)),
        ("stacked.pt", {"input": X.reshape(3, 2, 4), "target": Y.reshape(3, 2)}),
        ("loader.pt", [[*it] for it in zip(X.split(2), Y.split(2), strict=True)]),
        ("list.pt", {"input": X, "labels": Y.tolist()}),
    ],
)
def test_labels_beside_tensors(tmp_path, name, content):
    file = tmp_path / name
    np.savez(file, **content) if file.suffix == ".npz" else torch.save(content, file)
    model = ModelConfig(
        source="a:b", name="b", import_path=Path(), metrics={"accuracy": {"kind": "accuracy"}}
    )
    loaded = LoadedModel(torch.nn.Linear(4, 3), (torch.zeros(2, 4),))
    read = [*read_samples([file], model, loaded, Signature(loaded, model), warnings := [], True)]
    assert torch.equal(torch.cat([it.tensors[0] for it in read]), X)
    assert ([int(item.label) for it in read for item in it.items], warnings) == (Y.tolist(), [])


def test_features_with_decimal_commas_and_a_note_among_them(tmp_path):
    model = ModelConfig(source="a:b", name="b", import_path=Path())
    loaded = LoadedModel(torch.nn.Linear(2, 3), (torch.zeros(1, 2),))

    def read(content):
        (tmp_path / "x.csv").write_text(f"length;width;label\n1,5;2;a\n-3;4,25;b\n{content}")
        samples = read_samples([tmp_path / "x.csv"], model, loaded, Signature(loaded, model), [])
        return [it.tensors[0].tolist() for it in samples]

    assert read("") == [[[1.5, 2]], [[-3, 4.25]]]
    with pytest.raises(InputError, match="line 4: 'length' is 'n/a'"):
        read("n/a;1;a")


class TwoArguments(torch.nn.Module):
    def forward(self, x, y):
        return x + y


@pytest.mark.parametrize(
    ("module", "header", "row", "values", "label"),
    [
        (Apply(torch.neg), "x,y,z,label", "1,2,3,0", [[[1, 2, 3]]], "0"),
        (Apply(torch.neg), "x,y,z,class", "1,2,3,cat", [[[1, 2, 3]]], "cat"),
        (Apply(torch.neg), "a,b,c,y", "1,2,3,0", [[[1, 2, 3]]], "0"),
        (Apply(torch.neg), "a,notes,b,c,label", "1,a bit late,2,3,0", [[[1, 2, 3]]], "0"),
        (TwoArguments(), "y,x,label", "2,1,0", [[[1]], [[2]]], "0"),
    ],
)
def test_a_table_of_numbers_is_read_whatever_its_columns_are_called(
    tmp_path, module, header, row, values, label
):
    (file := tmp_path / "x.csv").write_text(f"{header}\n{row}\n{row}\n")
    model = ModelConfig(source="a:b", name="b", import_path=Path())
    loaded = LoadedModel(module, tuple(torch.tensor(values, dtype=torch.float32).mul(0)))
    first, _ = read_samples([file], model, loaded, Signature(loaded, model), warnings := [], True)
    assert ([it.tolist() for it in first.tensors], str(first.items[0].label)) == (values, label)
    assert ["skipped: notes" in it for it in warnings] == [True] * ("notes" in header)
