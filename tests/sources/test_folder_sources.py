import io
import json
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image
from source_support import exif_with, read_source, write
from support import REPOSITORY, build_split, encoded, photo, pillow_pixels
from torchvision.datasets import ImageFolder

import shardforge
from shardforge.errors import ShardError, SourceError

LABELS = np.random.default_rng(0).integers(0, 3, (30, 40), np.uint8)
LABELS[0] = 255
NAMES = ["road", "car", "sky"]
VOC_COLOURS = np.zeros((256, 3), np.uint8)
VOC_COLOURS[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)


def palette_png(indices, colours=VOC_COLOURS):
    image, stream = Image.fromarray(indices), io.BytesIO()
    image.putpalette(colours.tobytes())
    image.save(stream, "PNG")
    return stream.getvalue()


def test_class_folders_hold_what_torchvision_finds_less_the_clutter(tmp_path):
    root = tmp_path / "set [1]"
    write(root, dict.fromkeys(["a b/x.y.JPG", "a b/deep/(é).jpeg", "c/z.png"]))
    write(tmp_path, {"elsewhere/w.jpg": None})
    (root / "c/linked").symlink_to(tmp_path / "elsewhere")
    (root / "d").symlink_to(tmp_path / "elsewhere")
    theirs = ImageFolder(root)
    clutter = ["c/.DS_Store", "c/._z.png", "c/Thumbs.db", "c/@eaDir/z.png/t.jpg", "c/.ipynb_checkpoints/z.png"]
    write(root, dict.fromkeys([*clutter, "__MACOSX/c/z.png", ".ipynb_checkpoints/x.jpg", "c/notes.txt"]))
    (root / "c/up").symlink_to(root)
    ours = read_source(root, "ImageFolder")
    assert ours.catalog.classes == theirs.classes and ours.counts == {"files passed over: .txt extension": 1}
    assert sorted((f"{root}/{key}", each.gt_label) for key, each in ours.samples.items()) == sorted(theirs.samples)


def test_folders_have_a_limit_on_depth(tmp_path):
    write(tmp_path, {"a/" * 102 + "x.jpg": None})
    with pytest.raises(SourceError, match="more than 100 deep"):
        read_source(tmp_path, "ImageFolder")


def read_masks(root, mask, **options):
    write(root, {"images/sub/a.jpg": None, "masks/sub/a.png": mask})
    return read_source(root, "MaskFolder", **{"images": "images", "masks": "masks", "classes": NAMES} | options)


COLOURED = {"classes": {"#000000": "road", "#800000": "car", "#008000": "sky"}, "ignore": "#E0E0C0"}


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (encoded(LABELS, "PNG"), {}),
        (palette_png(LABELS), {}),
        (encoded(LABELS, "PNG", "RGB"), {}),
        (encoded(LABELS, "PNG", "LA"), {}),
        (encoded(LABELS.astype(np.uint16), "PNG"), {}),
        (encoded(LABELS.astype(np.int32), "TIFF"), {}),
        (encoded(LABELS + 1, "PNG"), {"classes": {1: "road", 2: "car", 3: "sky", 4: "car"}, "ignore": [0]}),
        (encoded(VOC_COLOURS[LABELS], "PNG"), COLOURED),
        (palette_png(255 - LABELS, VOC_COLOURS[::-1]), COLOURED),
    ],
    ids=range(9),
)
def test_masks_in_any_form_give_class_numbers(tmp_path, mask, options):
    found = read_masks(tmp_path, mask, **options)
    assert found.catalog.classes == NAMES and found.only.ignore_index == 255
    np.testing.assert_array_equal(found.only.gt_sem_seg, LABELS, strict=True)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (encoded(np.pad(LABELS[1:], [(1, 0), (0, 0)], constant_values=7), "PNG"), "the value 7, first at x=0, y=0"),
        (encoded(VOC_COLOURS[LABELS], "PNG"), "the colour #000000"),
        (encoded(LABELS), "save masks as PNG"),
        (encoded(LABELS, "PNG")[:-30], "cut short"),
        (encoded(LABELS[:15, :20], "PNG"), "annotated as 20×15, but the file is 40×30"),
    ],
    ids=range(5),
)
def test_a_bad_mask_is_named(tmp_path, mask, message):
    fault = read_masks(tmp_path, mask).fault
    assert "masks/sub/a.png" in fault and message in fault


def test_a_black_and_white_mask_is_not_silently_ignored(tmp_path):
    white = LABELS == 1
    mask = encoded(white.astype(np.uint8) * 255, "PNG")
    assert "{0: background, 255: object}" in read_masks(tmp_path, mask, classes=["no", "yes"]).fault
    assert np.array_equal(read_masks(tmp_path, mask, classes={0: "no", 255: "yes"}).only.gt_sem_seg, white)
    assert np.array_equal(read_masks(tmp_path, mask, classes=["no", "yes"], ignore=255).only.gt_sem_seg, white * 255)
    assert np.array_equal(read_masks(tmp_path, encoded(white, "PNG"), classes=["no", "yes"]).only.gt_sem_seg, white)


def test_more_than_255_classes_move_the_ignore_value(tmp_path):
    values = np.where(LABELS == 2, 999, LABELS.astype(np.uint16))
    sample = read_masks(tmp_path, encoded(values, "PNG"), classes=list(map(str, range(300))), ignore=[999]).only
    assert sample.ignore_index == 65535 and np.array_equal(sample.gt_sem_seg, np.where(values == 999, 65535, values))


def test_masks_pair_by_name_in_one_folder_too(tmp_path):
    mask = encoded(LABELS, "PNG")
    write(tmp_path, {"a_img.png": None, "A_Mask.png": mask, "b_img.jpg": None, "c_mask.png": mask})
    options = {"images": ".", "masks": ".", "classes": NAMES, "image_suffix": "_img", "mask_suffix": "_mask"}
    found = read_source(tmp_path, "MaskFolder", **options)
    assert found.entries["a_img.png"].files() == (f"{tmp_path}/a_img.png", f"{tmp_path}/A_Mask.png")
    assert list(found.samples) == ["a_img.png"] and "b_mask.png does not exist" in found.fault
    assert found.counts == {"masks passed over: no image": 1}


def test_a_turned_photo_must_match_its_mask(tmp_path):
    write(tmp_path, {"a.jpg": encoded(photo(30, 40), exif=exif_with(8)), "a.png": encoded(LABELS, "PNG")})
    options = {"images": ".", "masks": ".", "classes": NAMES}
    assert read_source(tmp_path, "MaskFolder", **options).only.image.shape == (30, 40, 3)
    write(tmp_path, {"a.png": encoded(LABELS.T, "PNG")})
    assert "`exif: ignore`" in read_source(tmp_path, "MaskFolder", **options).fault
    assert "`exif: ignore`" in read_source(tmp_path, "MaskFolder", **options, exif="apply").fault
    assert read_source(tmp_path, "MaskFolder", **options, exif="ignore").only.image.shape == (40, 30, 3)


def test_splits_with_other_class_orders_load_with_one_numbering(tmp_path):
    write(tmp_path, {"images/a.jpg": None, "masks/a.png": encoded(LABELS, "PNG")})
    source = {"type": "MaskFolder", "images": "images", "masks": "masks"}
    splits = {"train": {"source": source | {"classes": NAMES}}, "val": {"source": source | {"classes": NAMES[::-1]}}}
    with shardforge.loader(shardforge.build({"splits": splits}, root=tmp_path, output=tmp_path)["val"].url) as loader:
        (batch,) = loader
    assert np.array_equal(batch["target"][0], np.where(LABELS == 255, 255, 2 - LABELS))


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"SegmentationClass/a.png": palette_png(LABELS)}, ["background", "aeroplane", "bicycle"]),
        ({"SegmentationClass/a.png": encoded(VOC_COLOURS[LABELS], "PNG"), "class_names.txt": "\n".join(NAMES)}, NAMES),
        (
            {
                "SegmentationClass/a.png": encoded(VOC_COLOURS[np.where(LABELS < 3, 2 - LABELS, 255)], "PNG"),
                "labelmap.txt": "# label:color_rgb:parts:actions\nroad:0,128,0::\ncar:128,0,0::\nsky:0,0,0::\n",
            },
            NAMES,
        ),
    ],
)
def test_voc_class_masks(tmp_path, files, classes):
    write(tmp_path / "in", files | {"JPEGImages/a.jpg": None, "ImageSets/Segmentation/val.txt": "a"})
    summary = build_split(tmp_path / "in", tmp_path, {"type": "Voc", "task": "segmentation", "split": "val"})
    with shardforge.loader(summary.url) as loader:
        assert loader.classes[:3] == classes and np.array_equal(next(iter(loader))["target"][0], LABELS)


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data := encoded(photo(8, 6)) if data is None else data)
            tar.addfile(header, io.BytesIO(data))


def test_tars_of_the_webdataset_package_are_recompiled(tmp_path):
    originals = {}
    with webdataset.ShardWriter(str(tmp_path / "set-%02d.tar"), maxcount=3, verbose=0) as writer:
        for number in range(7):
            fields = {"jpg": encoded(photo(20, 10, number)), "cls": number * 2, "txt": f"é {number}"}
            originals[f"set-{number // 3:02d}.tar/{number}"] = fields = fields | {"json": {"n": [number]}}
            writer.write({"__key__": str(number), **fields})
    for number, shards in enumerate(["set-{00..02}.tar", ["set-00.tar", "*.tar"]]):
        summary = build_split(tmp_path, tmp_path / f"out{number}", {"type": "WebDataset", "shards": shards})
        dataset = shardforge.Dataset(summary.url)
        assert sorted(dataset.keys()) == sorted(originals) and dataset.classes == [str(each) for each in range(13)]
        for sample in dataset:
            original = originals[sample.key]
            assert np.array_equal(sample.image, pillow_pixels(original["jpg"]))
            assert (sample.gt_label, sample.txt, sample.json) == (original["cls"], original["txt"], original["json"])


def test_tar_labels_may_be_names_in_json_or_absent_and_pickles_stay_bytes(tmp_path):
    members = {"a.png": None, "a.json": b'{"label": "dog"}', "a.extra.pkl": pickle.dumps(print)}
    write_tar(tmp_path / "x.tar", members | {"b.jpg": None, "b.json": json.dumps({"label": "cat"}).encode()})
    found = read_source(tmp_path, "WebDataset", shards=".", label="json/label")
    assert found.catalog.classes == ["cat", "dog"] and [each.gt_label for each in found.samples.values()] == [1, 0]
    assert found.samples["x.tar/a"].extra_pkl == pickle.dumps(print)
    unlabelled = read_source(tmp_path, "WebDataset", shards="x.tar", label=None, fields=[]).samples["x.tar/a"]
    assert list(unlabelled.keys()) == ["image"]


def test_a_bad_tar_sample_fails_alone_but_a_cut_tar_fails_the_split(tmp_path):
    members = {"a.jpg": None, "a.cls": b"1\n", "b.jpg": None, "c.cls": b"0", "d.jpg": None, "d.cls": b"2"}
    write_tar(tmp_path / "x.tar", members | {"e.jpg": b"<html>", "e.cls": b"0"})
    found = read_source(tmp_path, "WebDataset", shards="x.tar", classes=["cat", "dog"])
    assert found.samples["x.tar/a"].gt_label == 1
    expected = ["`label: null`", "0 images", "its label '2' is not among the 2", "not an image"]
    assert all(text in str(error) for text, error in zip(expected, found.faults.values(), strict=True))

    write(tmp_path, {"cut.tar": (tmp_path / "x.tar").read_bytes()[:2560]})
    with pytest.raises(ShardError, match="cut short"):
        read_source(tmp_path, "WebDataset", shards="cut.tar", classes=2)
    write_tar(tmp_path / "unsorted.tar", {"a.jpg": None, "b.jpg": None, "a.cls": b"0", "b.cls": b"0"})
    with pytest.raises(SourceError, match="--sort=name"):
        read_source(tmp_path, "WebDataset", shards="unsorted.tar")


@pytest.mark.slow
def test_the_source_in_the_docs_builds(tmp_path):
    example = (REPOSITORY / "docs/extending.md").read_text().rpartition("```python\n")[2].partition("```")[0]
    recipe = "output: out\nsplits: {all: {source: {type: Listed, table: t.csv}}}"
    write(tmp_path, {"table.py": example, "r.yaml": recipe, "t.csv": "file,class\na.jpg,z\nb.jpg,y"})
    write(tmp_path, dict.fromkeys(["a.jpg", "b.jpg"]))
    subprocess.run(
        [sys.executable, "-m", "shardforge", "build", "r.yaml", "--import", "table"], cwd=tmp_path, check=True
    )
    assert {each.key: each.gt_label for each in shardforge.Dataset(tmp_path / "out/all")} == {"a.jpg": 1, "b.jpg": 0}
