"""The sources Table and Images. Their files are written by pandas, pyarrow and the csv module."""

import csv
import io
import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from source_support import read_source, write
from support import assert_same, build_split, encoded, photo
from table_support import write_hugging_face

import shardforge
from shardforge.errors import RecipeError, ShardforgeError, SourceError
from shardforge.shards import safe_pickle
from shardforge.sources.tabular.embedded import EmbeddedImages

IMAGES = dict.fromkeys(f"img/{name}.jpg" for name in ("00042", "00043", "b", "c"))
ROWS = [
    ["id", "kind", "patient", "age", "weight", "ok", "note"],
    ["00042", "dog", "007", "31", "1.5", "true", 'a, "b"; c'],
    ["00043", "cät", "012", "", "20.25", "False", ""],
    ["b", "dog", "100", "7", "NA", "TRUE", "two\nlines"],
]


def text_of(rows, delimiter=",", **options):
    csv.writer(stream := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return stream.getvalue()


def table(root, content, name="t.csv", **options):
    write(root, IMAGES | {name: content})
    return read_source(root, "Table", **{"table": name, "images": "img", "image": "id"} | options)


def fields(reading, *names):
    """Each sample's fields by its image's stem, with NaN as None."""
    return {
        key.removeprefix("img/").replace(".jpg", ""): tuple(
            None if (value := np.asarray(sample[name]).tolist()) != value else value for name in names
        )
        for key, sample in reading.samples.items()
    }


COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
SAVED = {
    "plain": text_of(ROWS),
    "tabs": text_of(ROWS, "\t", lineterminator="\n"),
    "semicolons and decimal commas": text_of(COMMAS, ";"),
    "a byte-order mark": text_of(ROWS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": text_of(ROWS, "\t").encode("utf-16"),
    "empty rows": text_of([[], *ROWS[:2], [""] * 7, [" "], *ROWS[2:], []]),
    "a title": "sep=;\n" + text_of([["Pets, 2024", *[""] * 6], [], *COMMAS], ";"),
    "an index and a trailing comma": text_of([[str(at or ""), *row, ""] for at, row in enumerate(ROWS)]),
    "two files joined": text_of([*ROWS[:2], ROWS[0], *ROWS[2:]]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_each_way_to_save_a_table_gives_the_same_samples(tmp_path, content):
    reading = table(tmp_path, content, label="kind")
    assert reading.catalog.classes == ["cät", "dog"] and not reading.faults
    assert fields(reading, "gt_label", "patient", "age", "weight", "ok", "note") == {
        "00042": (1, "007", 31.0, 1.5, True, 'a, "b"; c'),
        "00043": (0, "012", None, 20.25, False, ""),
        "b": (1, "100", 7.0, None, True, "two\nlines"),
    }
    assert len({tuple((name, type(value)) for name, value in each.items()) for each in reading.samples.values()}) == 1


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.parquet"])
def test_typed_formats_keep_their_types_and_fill_their_gaps(tmp_path, name):
    frame = pd.DataFrame({"id": [42, 43], "y": [1.5, 2], "code": ["12", None], "day": ["2020-01-02"] * 2})
    frame = frame.assign(n=pd.array([3, None], "Int64"), big=pd.array([10**12 + 1, None], "Int64"), v=[[1.0, 2], None])
    if name == "t.parquet":
        content = frame.astype({"code": "category"}).to_parquet()
    else:
        content = frame.to_json(orient="records", lines=name == "t.jsonl")
    reading = table(tmp_path, content, name, values="y")
    assert fields(reading, "gt_values", "code", "day", "n", "big") == {
        "00042": ([1.5], "12", "2020-01-02", 3.0, "1000000000001"),
        "00043": ([2.0], "", "2020-01-02", None, ""),
    }
    assert_same([each.v for each in reading.samples.values()], list(np.array([[1, 2], [np.nan] * 2], np.float32)))


UNREADABLE = {
    "id,kind\nb,é".encode("cp1252"): "t.csv:2: the byte 0xe9 is not UTF-8",
    'id,kind\nb,"cat\nc,dog\n': "t.csv:2: the quote that opens",
    "id,kind\n\nb,cat\nc,dog,3\n00042,cat": "row 4: 'c,dog,3' has 3 cells",
    "b,cat\nc,dog": "list its columns in `header`",
    "id,Kinds\nb,cat": "Did you mean 'Kinds'",
    "id,kind,kind\nb,cat,dog": "two columns called 'kind'",
    "id,kind\nb,0.5\nc,1": "name the column in `values`",
    "id,kind": "has no rows",
    "\n": "is empty",
    b"PK\3\4...": "a workbook",
}


@pytest.mark.parametrize(("content", "cause"), UNREADABLE.items())
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, cause):
    with pytest.raises(SourceError) as error:
        table(tmp_path, content, label="kind")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("t.jsonl", '{"id": "b"}\n{"id": ', "t.jsonl:2: "), ("t.parquet", "PAR1", "no whole Parquet file")],
)
def test_a_cut_file_says_so(tmp_path, name, content, cause):
    with pytest.raises(SourceError, match=cause):
        table(tmp_path, content, name)


def test_options_say_what_a_file_does_not_show(tmp_path):
    options = {"header": ["id", "kind", "w", "v"], "delimiter": " ", "encoding": "cp1252", "decimal": ","}
    reading = table(tmp_path, "b é 1,234 10".encode("cp1252"), label="kind", text=["v"], **options)
    assert (reading.catalog.classes, reading.only.w, reading.only.v) == (["é"], 1.234, "10")
    assert table(tmp_path, 'id\tsaid\nb\t"No" he said\n', "t.tsv", caption="said").only.caption == '"No" he said'


def test_numbers_that_may_hold_thousands_are_not_guessed(tmp_path):
    with pytest.raises(SourceError, match=r"row 2: its 'y' is '1,234'.*decimal"):
        table(tmp_path, "id;y\nb;1,234", values="y")
    with pytest.raises(SourceError, match=r"'1\.234'"):
        table(tmp_path, "id;y;z\nb;1.234;0,5", values="y")
    reading = table(tmp_path, 'id,y\nb,"1,10"')
    assert reading.only.y == "1,10" and "stays text" in str(reading.counts)


@pytest.mark.parametrize(
    ("cells", "options", "classes", "labels"),
    [
        ("3 0 3.0", {}, "0 1 2 3", [3, 0, 3]),
        ("10 9 10", {"classes": "found"}, "9 10", [1, 0, 1]),
        ("1 -1 1", {}, "-1 1", [1, 0, 1]),
        ("00042 00007 00042", {}, "00007 00042", [1, 0, 1]),
        ("1 0 b", {"classes": ["a", "b"]}, "a b", [1, 0, 1]),
        ("1 2 3", {"classes": ["3", "2", "1"]}, "3 2 1", [2, 1, 0]),
        ("1 NA -1", {"unlabelled": "keep"}, "-1 1", [1, -1, 0]),
        ("2 NA -1", {"unlabelled": "keep"}, "0 1 2", [2, -1, -1]),
        ("none NA a", {"unlabelled": "drop"}, "a none", [1, 0]),
    ],
)
def test_classes(tmp_path, cells, options, classes, labels):
    reading = table(tmp_path, text_of([["id", "y"], *zip(["b", "c", "42"], cells.split())]), label="y", **options)
    assert reading.catalog.classes == classes.split() and not reading.faults
    assert [each.gt_label for each in reading.samples.values()] == labels


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,y\nb,owl cat\nc,\n42,cat", {}),
        ("id,y\nb,owl | cat|owl\nc,\n42,cat", {}),
        ("id,y\nb,\"['owl', 'cat']\"\nc,[]\n42,['cat']", {}),
        ("id,y,fold\nb,owl,1\nc,,1\n42,cat,2\nb,cat,1", {}),
        ("id,y\nb,1+0\nc,\n42,0", {"separator": "+", "classes": ["cat", "owl"]}),
        ("id,cat,owl\nb,1,1.0\nc,0,no\n42,True,0", {"labels": ["cat", "owl"]}),
        ("id,y\nb,[1 1]\nc,[0 0]\n42,[1 0]", {"classes": ["cat", "owl"]}),
        ("id,cat,owl\nb,1,1\nc,-1,-1\n42,1,-1", {"labels": ["cat", "owl"]}),
        ('{"id":"b","y":["owl","cat"]}\n{"id":"c","y":[]}\n{"id":42,"y":["cat"]}', {"name": "t.jsonl"}),
    ],
)
def test_several_labels(tmp_path, content, options):
    reading = table(tmp_path, content, **{"labels": "y"} | options)
    assert reading.catalog.classes == ["cat", "owl"]
    assert {key: sorted(own) for key, (own,) in fields(reading, "gt_labels").items()} == {
        "b": [0, 1],
        "c": [],
        "00042": [0],
    }


def test_names_with_spaces_are_not_cut_without_a_sign(tmp_path):
    with pytest.raises(SourceError, match="separator"):
        table(tmp_path, "id,y\nb,snowy owl\nb,wild cat", labels="y")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ("gone,1,1", {"label": "y"}, "the image gone is not in"),
        (",1,1", {"label": "y"}, "row 3: its 'id' is empty"),
        ("c,,1", {"label": "y"}, "row 3: its 'y' is empty. To accept such rows"),
        ("c,7,1", {"label": "y", "classes": ["a", "b"]}, "none of the 2 classes"),
        ("c,0,1\nc,1,1", {"label": "y"}, "name that column in `labels`"),
        ("c,1,1\nc,1,2", {"label": "y"}, "differs in 'z'"),
        ("c,1,-1", {"labels": ["y", "z"]}, "must be 0 or 1"),
        ("c,1,", {"values": ["y", "z"]}, "its 'z' is missing"),
        ("c,1,1e+99", {"values": ["y", "z"]}, "too large"),
    ],
)
def test_a_faulty_row_is_one_bad_sample(tmp_path, rows, options, cause):
    reading = table(tmp_path, f"id,y,z\nb,1,0\n{rows}", **options)
    assert list(reading.samples) == ["img/b.jpg"] and cause in reading.fault


def test_a_name_without_its_extension_must_mean_one_file(tmp_path):
    write(tmp_path, {"img/b.png": encoded(photo(8, 8), "PNG"), "img/c.txt": ""})
    reading = table(tmp_path, "id\nb\nC\n00042.JPG")
    assert list(reading.samples) == ["img/c.jpg", "img/00042.jpg"] and "could be b.jpg or b.png" in reading.fault


def test_rows_are_chosen_repeated_and_renamed(tmp_path):
    content = "id,fold,key,label,caption\nb,0,x,1,7\nb,1,y,1,8\nc,2,z,1,9"
    reading = table(tmp_path, content, where={"fold": [0, 1]}, repeated="keep")
    assert fields(reading, "key_", "label_", "caption") == {"b": ("x", 1, "7"), "b#2": ("y", 1, "8")}
    assert list(table(tmp_path, content, key="key", fields=[]).samples) == ["x", "y", "z"]
    with pytest.raises(SourceError, match="has only"):
        table(tmp_path, content, where={"fold": 3})


def test_metadata_files_name_the_images_beside_them(tmp_path):
    for folder in "pq":
        write(tmp_path / folder, {"a.jpg": None, "metadata.jsonl": json.dumps({"file_name": "a.jpg", "text": folder})})
    reading = read_source(tmp_path, "Table", table="*/metadata.jsonl", caption="text")
    assert fields(reading, "caption") == {"p/a": ("p",), "q/a": ("q",)}


def test_two_targets_are_refused_with_the_recipe(tmp_path):
    with pytest.raises(RecipeError, match="label and values would each give the target"):
        build_split(tmp_path, tmp_path / "out", {"type": "Table", "table": "t.csv", "label": "a", "values": "b"})


def test_hugging_face_parquet(tmp_path):
    files = [encoded(photo(16, 12, seed), "PNG") for seed in range(7)]
    write_hugging_face(tmp_path / "train-0.parquet", files[:5], [2, 0, 1, -1, 2], ["owl", "cat", "owl"])
    write_hugging_face(tmp_path / "train-1.parquet", [files[5], None], [1, 1], ["owl", "cat", "owl"])
    reading = read_source(tmp_path, "Table", table="train-*.parquet", label="label")
    assert reading.catalog.classes == ["owl", "cat", "owl"] and "row 1: the column 'image' holds no" in reading.fault
    assert list(reading.samples)[4:] == ["train-0.parquet/4", "train-1.parquet/0"]
    assert [each.gt_label for each in reading.samples.values()] == [2, 0, 1, -1, 2, 1]
    assert_same([each.image for each in reading.samples.values()], [photo(16, 12, seed) for seed in range(6)])


def test_a_rebuild_keeps_the_embedded_images_that_are_unchanged(tmp_path):
    files = {f"{seed}.png": encoded(photo(16, 12, seed), "PNG") for seed in range(8)}

    def build(files, labels):
        write_hugging_face(tmp_path / "t.parquet", list(files.values()), labels, ["a", "b"], list(files))
        return build_split(tmp_path, tmp_path / "out", {"type": "Table", "table": "t.parquet", "label": "label"})

    assert build(files, [0] * 8).compiled == 8
    with mock.patch.object(EmbeddedImages, "_copy", side_effect=AssertionError("nothing needs unpacking")):
        assert build(files, [0] * 8).compiled == 0
    summary = build({"new.png": files["0.png"]} | files | {"3.png": files["4.png"]}, [0] * 8 + [1])
    dataset = shardforge.Dataset(summary.url)
    assert summary.compiled == 3 and dataset["7.png"].gt_label == 1
    assert_same(dataset["3.png"].image, photo(16, 12, 4))


def test_embedded_images_are_not_all_held_in_memory(tmp_path):
    blobs = [np.random.default_rng(seed).bytes(1 << 14) for seed in range(1000)]
    options = {"use_dictionary": False, "write_batch_size": 8, "data_page_size": 1 << 17}
    pq.write_table(pa.table({"jpg": blobs}), tmp_path / "t.parquet", **options)
    images, held, before = EmbeddedImages([tmp_path / "t.parquet"], "jpg"), Counter(), pa.total_allocated_bytes()
    copy = images._copy
    images._copy = lambda image: held.update([pa.total_allocated_bytes() - before]) or copy(image)
    assert [images.read(0, row) for row in (999, 0, 500)] == [blobs[999], blobs[0], blobs[500]]
    assert held.total() == 1000 and max(held) < 5 << 20


@pytest.mark.parametrize("target", [{"labels": "tags"}, {"values": ["x", "n"]}, {}], ids=["labels", "values", "none"])
def test_batches_match_the_table_and_unpickle_no_sample_of_their_own(tmp_path, target):
    rng, count = np.random.default_rng(0), 48
    hot = rng.random((count, 5)) < 0.3
    frame = pd.DataFrame({"id": [f"{at}.jpg" for at in range(count)], "x": rng.normal(size=count), "n": range(count)})
    frame["tags"] = [" ".join(np.array(list("abcde"))[row]) for row in hot]
    frame["gaps"], frame["note"] = frame.n.where(frame.n % 3 > 0).astype("Int64"), ["", "é" * 200] * (count // 2)
    write(tmp_path, dict.fromkeys(frame.id) | {"t.csv": frame.to_csv(index=False)})
    url = build_split(tmp_path, tmp_path / "out", {"type": "Table", "table": "t.csv", "image": "id", **target}).url
    with (
        mock.patch.object(safe_pickle, "loads", wraps=safe_pickle.loads) as loads,
        shardforge.loader(url, count) as run,
    ):
        (batch,) = run
    assert loads.call_count <= 6
    rows = [int(key.removesuffix(".jpg")) for key in batch["key"]]
    wanted = {"labels": hot, "values": frame[["x", "n"]].to_numpy()}
    assert ("target" in batch) == bool(target)
    for name in target:
        assert_same(batch["target"], torch.tensor(wanted[name][rows], dtype=torch.float32))
    assert batch["note"] == frame.note[rows].tolist()
    np.testing.assert_array_equal(batch["gaps"], frame.gaps[rows].to_numpy(np.float32, na_value=np.nan))


@pytest.mark.slow
def test_pyarrow_is_imported_only_for_a_table():
    code = "import sys, shardforge.sources; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_images_take_their_captions(tmp_path):
    write(tmp_path, {"a.jpg": None, "a.txt": "\ufeffan owl\r\n", "p/b.JPG": None, "p/b.JPG.txt": "007", "c.jpg": None})
    reading = read_source(tmp_path, "Images")
    assert {key: each.caption for key, each in reading.samples.items()} == {"a.jpg": "an owl", "p/b.JPG": "007"}
    assert isinstance(reading.faults["c.jpg"], ShardforgeError) and "captions: optional" in reading.fault
    assert read_source(tmp_path, "Images", captions="optional").samples["c.jpg"].caption == ""
    assert [each.keys() for each in read_source(tmp_path, "Images", captions=False).samples.values()] == [["image"]] * 3


def test_arrays_are_images_only_where_there_are_no_others(tmp_path):
    np.save(tmp_path / "a.npy", photo(8, 8))
    assert list(read_source(tmp_path, "Images").samples) == ["a.npy"]
    write(tmp_path, {"b.jpg": None})
    assert list(read_source(tmp_path, "Images").samples) == ["b.jpg"]


@pytest.mark.parametrize(
    ("first", "second", "classes", "targets"),
    [
        ("[0, 1]", "[1, 0]", ["0", "1"], [[1], [0]]),
        ("[0, 1]", "[1]", ["0", "1"], [[0, 1], [1]]),
        ("{'a', 'b'}", "set()", ["a", "b"], [[0, 1], []]),
        ("('a', 'b')", "('b',)", ["a", "b"], [[0, 1], [1]]),
        ("(0, 2)", "()", ["0", "1", "2"], [[0, 2], []]),
        ("(unsure)", "cat", ["(unsure)", "cat"], [[0], [1]]),
    ],
)
def test_printed_flags_sets_and_tuples(tmp_path, first, second, classes, targets):
    reading = table(tmp_path, f'id,y\nb,"{first}"\nc,"{second}"', labels="y")
    assert reading.catalog.classes == classes
    assert [each.gt_labels.tolist() for each in reading.samples.values()] == targets


def test_large_ids_that_pandas_wrote_as_floats_stay_exact(tmp_path):
    reading = table(tmp_path, "id,gaps,full,small,real\nb,20000001.0,20000001.0,2.0,20000001.5\nc,,3.0,,1.0")
    assert fields(reading, "gaps", "full", "small", "real") == {
        "b": ("20000001", 20000001, 2.0, 20000001.5),
        "c": ("", 3, None, 1.0),
    }
    assert all(type(each.full) is int for each in reading.samples.values())
