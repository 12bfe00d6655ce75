import json
import os
import subprocess
import sys

import numpy as np
import pytest
from build_support import visible_files
from PIL import Image, ImageOps
from support import RECIPES, SAMPLE_DATA, build_split, encoded, mean_error, photo, write_class_folders

import shardforge
from shardforge.errors import BuildError, ImageError, MissingFileError, SourceError

FOLDER = {"type": "ImageFolder"}


@pytest.mark.slow
def test_the_same_bytes_for_any_worker_count_place_or_process(tmp_path):
    setting = "splits.train.store.max_shard_bytes=40kB"
    shardforge.build(RECIPES / "coco.yaml", output=tmp_path / "a", workers=1, overrides=[setting])
    (tmp_path / "moved").symlink_to(SAMPLE_DATA / "coco")
    command = ["build", RECIPES / "coco.yaml", "--root", "moved", "--output", "b", "--workers", "5", "--set", setting]
    subprocess.run([sys.executable, "-m", "shardforge", *command], cwd=tmp_path, check=True)
    assert visible_files(tmp_path / "a") == visible_files(tmp_path / "b")
    assert len(list((tmp_path / "a/train").glob("*.tar"))) > 3


def test_samples_are_shuffled_and_the_summary_is_true(tmp_path):
    summary = build_split(write_class_folders(tmp_path / "in", 30), tmp_path, FOLDER, store={"max_shard_bytes": 30_000})
    shards = list((tmp_path / "all").glob("*.tar"))
    assert (summary.samples, summary.shards) == (30, len(shards))
    assert summary.bytes == sum(path.stat().st_size for path in shards)
    assert np.count_nonzero(np.diff([sample.gt_label for sample in shardforge.Dataset(summary.url)])) > 10


def test_offline_steps_are_stored_losslessly_unless_jpeg_is_asked_for(tmp_path):
    root = write_class_folders(tmp_path / "in", 3, (90, 60))
    offline = [{"type": "LimitSize", "max_size": 45}]
    exact = shardforge.Dataset(build_split(root, tmp_path / "a", FOLDER, offline=offline).url)
    lossy = build_split(root, tmp_path / "b", FOLDER, offline=offline, store={"format": "jpeg", "quality": 95})
    for sample, other in zip(exact, shardforge.Dataset(lossy.url)):
        assert np.array_equal(sample.image, np.asarray(Image.open(root / sample.key).resize((45, 30), Image.BICUBIC)))
        assert (sample.ori_shape, sample.img_shape) == ((60, 90), (30, 45))
        assert 0 < mean_error(sample.image, other.image) < 8


def test_an_offline_callable_may_edit_add_and_drop(tmp_path):
    def edit(sample):
        sample["image"][0, 0] = 7
        sample["note"] = {"length": len(sample["key"])}
        return None if sample["gt_label"] == 1 else sample

    summary = build_split(write_class_folders(tmp_path / "in", 9), tmp_path, FOLDER, offline=[edit])
    assert summary.samples == 6 and "3  samples dropped: an offline transform" in str(summary)
    for sample in shardforge.Dataset(summary.url):
        assert sample.image[0, 0].tolist() == [7, 7, 7] and sample.note == {"length": len(sample.key)}


def test_a_value_that_could_not_be_read_back_fails_the_build(tmp_path):
    offline = [lambda sample: {**sample, "tags": {"names": {"a set"}}}]
    with pytest.raises(BuildError, match=r"\.jpg: the field 'tags\.names' holds a builtins\.set"):
        build_split(write_class_folders(tmp_path / "in", 3), tmp_path, FOLDER, offline=offline)


@pytest.mark.parametrize("content", [b"", b"<html>", encoded(photo(64, 64))[:900], encoded(photo(64, 64), "PNG")[:900]])
def test_an_undecodable_image_is_named_and_the_previous_build_survives(tmp_path, content):
    root = write_class_folders(tmp_path / "in", 6)
    build_split(root, tmp_path / "out", FOLDER)
    before = visible_files(tmp_path / "out")
    (root / "class1/bad.jpg").write_bytes(content)
    with pytest.raises((ImageError, BuildError), match=r"class1/bad\.jpg"):
        build_split(root, tmp_path / "out", FOLDER)
    assert visible_files(tmp_path / "out") == before


def test_a_rebuild_removes_its_old_shards_and_nothing_else(tmp_path):
    root = write_class_folders(tmp_path / "in", 9)
    build_split(root, tmp_path, FOLDER, store={"max_shard_bytes": 1})
    (tmp_path / "all/notes.txt").write_text("mine")
    build_split(root, tmp_path, FOLDER)
    assert sorted(path.name for path in (tmp_path / "all").glob("[!.]*")) == [
        "manifest.json",
        "notes.txt",
        "shard-000000.tar",
    ]


@pytest.mark.parametrize("name", ["shard-000000.tar", "manifest.json"])
def test_files_of_other_tools_are_not_overwritten(tmp_path, name):
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / name).write_text("{}")
    with pytest.raises(BuildError, match=name):
        build_split(write_class_folders(tmp_path / "in", 3), tmp_path, FOLDER)
    assert (tmp_path / "all" / name).read_text() == "{}"


def test_class_folders_as_people_have_them(tmp_path):
    image = encoded(photo(9, 7))
    wanted = ["b/x.JPG", "b/deep/er/é [1].v2.jpeg", "c/png_inside.jpg"]
    for name in [*wanted, "b/._x.jpg", "b/Thumbs.db", ".ipynb_checkpoints/x.jpg", "__MACOSX/b/x.jpg", "loose.jpg"]:
        path = tmp_path / "data [x]/train" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(photo(9, 7), "PNG") if "png" in name else image)
    root = tmp_path / "data [x]"
    (root / "train/Empty").mkdir()
    (root / "train/b/loop").symlink_to(root / "train/b")
    (root / "val").mkdir()
    (root / "val/c").symlink_to(root / "train/c")
    summaries = shardforge.build(RECIPES / "imagenet.yaml", root=root, output=tmp_path)
    train, val = (shardforge.Dataset(summaries[name].url) for name in ("train", "val"))
    assert sorted(train.keys()) == sorted(f"train/{name}" for name in wanted)
    assert train.classes == val.classes == ["Empty", "b", "c"] and val[0].gt_label == 2
    assert summaries["train"].counts["images dropped: in no class folder"] == 1
    with pytest.raises(FileNotFoundError, match="no subfolders"):
        build_split(root / "train/c", tmp_path, FOLDER)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_viewers_do(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (tmp_path / "in/a").mkdir(parents=True)
    (tmp_path / "in/a/x.jpg").write_bytes(encoded(photo(24, 16), exif=exif))
    (sample,) = shardforge.Dataset(build_split(tmp_path / "in", tmp_path, FOLDER).url)
    assert np.array_equal(sample.image, np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "in/a/x.jpg"))))


@pytest.fixture
def build_coco(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(photo(40, 30)))

    def build(*annotations, **image):
        content = {
            "images": [{"id": 5, "file_name": "a.jpg", "width": 40, "height": 30} | image],
            "annotations": [{"image_id": 5, "category_id": 90} | each for each in annotations],
            "categories": [{"id": 90, "name": "z"}, {"id": 2, "name": "a"}],
        }
        (tmp_path / "coco.json").write_text(json.dumps(content))
        return build_split(tmp_path, tmp_path / "out", {"type": "Coco", "images": ".", "annotations": "coco.json"})

    return build


def test_coco_boxes_are_clamped_then_filtered_with_their_columns(build_coco):
    summary = build_coco(
        {"bbox": [50, 0, 5, 5], "area": 1},
        {"bbox": [-5, 20, 15, 20], "area": 2, "category_id": 2},
        {"bbox": [1, 1, 2, 3]},
        {"bbox": [1, 1, 9, 9], "iscrowd": 1},
        {},
    )
    (sample,) = shardforge.Dataset(summary.url)
    assert sample.gt_instances.bboxes.tolist() == [[0, 20, 10, 30], [1, 1, 3, 4]]
    assert (sample.gt_instances.labels.tolist(), sample.gt_instances.area.tolist()) == ([1, 0], [2, 6])
    assert sample.ignored_instances.bboxes.tolist() == [[1, 1, 10, 10]]
    assert summary.counts == {
        "annotations dropped: no box": 1,
        "boxes clipped to the image": 1,
        "boxes dropped: empty": 1,
    }


def test_coco_faults_name_the_image(build_coco):
    with pytest.raises((MissingFileError, BuildError), match=r"gone\.jpg"):
        build_coco(file_name="gone.jpg")
    with pytest.raises((SourceError, BuildError), match=r"a\.jpg.*80×60.*40×30"):
        build_coco(width=80, height=60)
    with pytest.raises((SourceError, BuildError), match="category_id 7"):
        build_coco({"bbox": [1, 1, 2, 2], "category_id": 7})


def test_splits_that_list_classes_differently_share_one_numbering(tmp_path, coco_shards):
    content = json.loads((SAMPLE_DATA / "coco/annotations/instances_val2017.json").read_text())
    content["categories"].reverse()
    (tmp_path / "val.json").write_text(json.dumps(content))
    overrides = {"splits.val.source.annotations": os.fspath(tmp_path / "val.json")}
    summary = shardforge.build(RECIPES / "coco.yaml", output=tmp_path, split="val", overrides=overrides)["val"]
    ours, usual = shardforge.Dataset(summary.url), shardforge.Dataset(coco_shards / "val")
    assert ours.classes == usual.classes
    assert [each.gt_instances.labels.tolist() for each in ours] == [each.gt_instances.labels.tolist() for each in usual]
