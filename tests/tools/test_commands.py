"""info, verify and bench."""

import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections import Counter

import pytest
import webdataset
from braceexpand import braceexpand
from command_support import run, run_json
from servers import loopback_only, s3, s3_server  # noqa: F401
from support import RECIPES, SAMPLE_DATA, encoded, make_folder_dataset, photo, write_class_folders
from web_server import WebServer

import shardforge
from shardforge.compiler import sample_job
from shardforge.imaging.stored import StoredImage
from shardforge.tools.bench import bench

CROP, FLIP = {"type": "RandomResizedCrop", "size": 16}, {"type": "RandomHorizontalFlip"}
JITTER, NORMALIZE = {"type": "ColorJitter", "brightness": 0.5}, {"type": "Normalize"}


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from shardforge.cli import main\n"
        "for name in ([], *([each] for each in main.commands)): main([*name, '--help'], standalone_mode=False)\n"
        "assert not sys.modules.keys() & {'torch', 'numpy', 'pydantic'}"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {name} " in output for name in ("init", "build", "info", "verify", "preview", "bench"))


def test_info_agrees_with_the_annotations_and_the_files(coco_shards):
    splits = run_json("info", coco_shards)["splits"]
    assert [each["url"] for each in splits] == [str(coco_shards / name) for name in ("train", "val")]
    val, source = splits[1], json.loads((SAMPLE_DATA / "coco/annotations/instances_val2017.json").read_text())
    objects = Counter(each["category_id"] for each in source["annotations"] if not each["iscrowd"])
    expected = {each["name"]: objects[each["id"]] for each in source["categories"]}
    assert dict(zip(val["classes"], val["census"]["counts"])) == expected
    widths = sorted(each["width"] for each in source["images"])
    assert val["census"]["width"] == [widths[0], widths[(len(widths) - 1) // 2], widths[-1]]
    assert (val["samples"], val["bytes"]) == (len(widths), sum(p.stat().st_size for p in coco_shards.glob("val/*.tar")))
    assert val["recipe"]["source"]["images"] == "val2017"
    assert "objects in 2 of the samples" in run("info", coco_shards / "val", "--samples", 2)


def test_the_pattern_serves_stock_webdataset_and_info_itself(imagenet_shards):
    (train,) = run_json("info", imagenet_shards / "train")["splits"]
    assert train["census"]["counts"] == [16, 16, 16] and len(list(braceexpand(train["pattern"]))) == train["shards"] > 1
    assert sum(1 for _ in webdataset.WebDataset(train["pattern"], shardshuffle=False)) == 48
    assert run_json("info", train["pattern"])["splits"][0]["census"] == train["census"]
    assert run_json("info", imagenet_shards / "train/shard-00000{0,2}.tar")["splits"][0]["pattern"] is None


def resize(size, **options):
    return {"type": "Resize", "size": size, **options}


@pytest.mark.parametrize(
    ("runtime", "loader", "passes", "offline"),
    [
        ([CROP, FLIP, NORMALIZE], {}, 1, 0),
        ([CROP, {"type": "ColorJitter", "hue": 0.1}, FLIP, NORMALIZE], {}, 3, 0),
        ([resize(24), {"type": "CenterCrop", "size": 16}, FLIP, NORMALIZE], {}, 1, 2),
        ([resize(24), resize(16, interpolation="bicubic")], {}, 2, 2),
        ([{"type": "Pad", "padding": 2}, resize(16)], {}, 2, 2),
        ([resize(16), NORMALIZE], {"fuse": False}, 2, 1),
    ],
)
def test_the_plan_tells_what_the_loader_does(tmp_path, runtime, loader, passes, offline):
    split = make_folder_dataset(tmp_path, 4, runtime=runtime, loader=loader)
    plan = run_json("info", split)["splits"][0]["plan"]
    assert (plan["passes_per_image"], plan["offline"]) == (passes, [each["type"] for each in runtime[:offline]])
    assert ("written once" in run("info", split)) == (passes == 1)
    if offline:
        make_folder_dataset(tmp_path / "moved", 4, offline=runtime[:offline], runtime=runtime[offline:])


def test_the_plan_counts_the_pixels_that_a_crop_spares(tmp_path):
    split = make_folder_dataset(tmp_path, 2, (640, 480), runtime=[{"type": "CenterCrop", "size": 160}])
    plan = run_json("info", split)["splits"][0]["plan"]
    assert 160**2 / (640 * 480) <= plan["decoded_share"] < 0.3 and plan["offline_bytes"] == 3 * 160**2


def test_a_crop_after_a_mosaic_and_a_warp_spares_what_is_not_shown(tmp_path):
    shares = []
    for size in (640, 100):
        runtime = [
            {"type": "Mosaic", "size": 320},
            {"type": "RandomAffine", "degrees": 5},
            {"type": "CenterCrop", "size": size},
        ]
        shardforge.build(RECIPES / "coco.yaml", output=tmp_path, split="val", overrides={"splits.val.runtime": runtime})
        shares.append(run_json("info", tmp_path / "val")["splits"][0]["plan"]["decoded_share"])
    assert shares[0] > 0.7 and 0 < shares[1] < 0.1


@pytest.mark.slow
def test_a_users_type_needs_import_for_the_plan_only(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (plugin := tmp_path / "steps_for_info.py").write_text(
        "import shardforge\n@shardforge.register\ndef KeepForInfo():\n    return lambda sample: sample\n"
    )
    write_class_folders(tmp_path / "images", 3)
    split = {"source": {"type": "ImageFolder"}, "runtime": [{"type": "KeepForInfo"}, CROP]}
    (tmp_path / "r.yaml").write_text(json.dumps({"root": "images", "output": ".", "splits": {"all": split}}))
    subprocess.run([sys.executable, "-m", "shardforge", "build", tmp_path / "r.yaml", "--import", plugin], check=True)
    text = run("info", tmp_path / "all")
    assert "3 samples" in text and "KeepForInfo" in text.partition("Run-time plan")[2] and "--import" in text
    assert "KeepForInfo" in run("bench", tmp_path / "all", code=1)
    plan = run_json("info", tmp_path / "all", "--import", plugin)["splits"][0]["plan"]
    assert ([each["stage"] for each in plan["steps"]], plan["offline"]) == (["barrier", "resample"], [])


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def first_member(shard):
    with tarfile.open(shard) as tar:
        return tar.next()


def damage_in(*arguments):
    verdict = run_json("verify", *arguments, code=3)
    assert not verdict["ok"]
    return [(each["file"].rpartition("/")[2], each["key"]) for each in verdict["damage"]]


def test_verify_reads_all_of_an_output(imagenet_shards):
    size = sum(path.stat().st_size for path in imagenet_shards.glob("*/*.tar"))
    verdict = run_json("verify", imagenet_shards, "--deep")
    assert (verdict["ok"], verdict["samples"], verdict["bytes"]) == (True, 60, size)


def test_verify_notices_a_changed_bit_anywhere(small_split):
    shard = small_split / "shard-000001.tar"
    size = shard.stat().st_size
    for offset in [*range(0, size, 499), size - 1]:
        flip_bit(shard, offset)
        assert [file for file, _ in damage_in(small_split)] == [shard.name]
        flip_bit(shard, offset)
    assert run("verify", small_split).startswith("OK: 12 samples")


def test_verify_goes_on_and_names_each_fault(small_split):
    first, second, third = sorted(small_split.glob("*.tar"))[:3]
    key = shardforge.Dataset(first).keys()[0]
    flip_bit(first, first_member(first).offset_data + 100)
    second.write_bytes(second.read_bytes()[:-600])
    assert damage_in(small_split / "*.tar") == [(first.name, key), (second.name, None)]
    third.unlink()
    assert damage_in(small_split) == [(first.name, key), (second.name, None), (third.name, None)]
    text = run("verify", small_split, code=3)
    assert key in text and "cut or replaced" in text and "it is missing" in text and "DAMAGED: 3 files" in text
    (small_split / "manifest.json").write_text("{")
    assert damage_in(small_split) == [("manifest.json", None)]


def test_a_split_that_lost_its_manifest_is_not_passed_over(small_split):
    shutil.copytree(small_split, small_split.with_name("val"))
    (small_split / "manifest.json").unlink()
    assert "all has no manifest.json" in run("verify", small_split.parent, code=1)


def test_only_deep_finds_an_image_that_was_stored_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_job, "encode_lossless", lambda *_: StoredImage(b"no JPEG", 1, 40, 30))
    split = make_folder_dataset(tmp_path, 1)
    run("verify", split)
    assert damage_in(split, "--deep") == [("shard-000000.tar", "class0/0.jpg")]


def test_verify_checks_the_list_of_skipped_samples(tmp_path):
    (write_class_folders(tmp_path / "images", 3) / "class0/bad.jpg").write_bytes(b"no JPEG")
    recipe = {"splits": {"all": {"source": {"type": "ImageFolder"}}}}
    shardforge.build(recipe, root=tmp_path / "images", output=tmp_path, skip_bad=True, max_bad_share=1)
    run("verify", tmp_path / "all")
    flip_bit(tmp_path / "all/skipped.jsonl", 3)
    assert damage_in(tmp_path / "all") == [("skipped.jsonl", None)]


@pytest.mark.parametrize("command", ["info", "verify", "bench", "preview"])
def test_what_is_no_dataset_is_an_error_and_not_damage(command, tmp_path):
    assert "does not exist" in run(command, tmp_path / "absent", code=1)
    assert "has no manifest.json" in run(command, tmp_path, code=1)
    run(command, tmp_path, "--storage-option", "secret", code=2)


def test_the_commands_work_on_a_bucket(s3, small_split, tmp_path):  # noqa: F811
    url = s3.upload(small_split, "set/train")
    (remote,), (local,) = (run_json("info", each)["splits"] for each in (f"{s3.url}/set", small_split))
    assert remote["pattern"].startswith(f"{url}/shard-{{000000..")
    assert (remote["census"], remote["plan"]) == (local["census"], local["plan"])
    assert run_json("verify", f"{s3.url}/set", "--deep") == run_json("verify", small_split, "--deep")
    assert run_json("bench", url, "--seconds", 0, "--storage-option", f"endpoint={s3.endpoint}")["images"] == 12
    for name, each in (("remote.png", url), ("local.png", small_split)):
        run("preview", each, "-o", tmp_path / name)
    assert (tmp_path / "remote.png").read_bytes() == (tmp_path / "local.png").read_bytes()

    cut = (small_split / "shard-000001.tar").read_bytes()[:700]
    s3.client.put_object(Bucket=s3.name, Key="set/train/shard-000001.tar", Body=cut)
    s3.client.put_object(Bucket=s3.name, Key="set/train/shard-000002.tar", Body=b"")
    s3.client.delete_object(Bucket=s3.name, Key="set/train/shard-000000.tar")
    assert damage_in(url) == [(f"shard-00000{number}.tar", None) for number in range(3)]


def busy(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def limit_of(split, **options):
    speed = bench(str(split), seconds=0.25, batch_size=2, **options)
    assert sum(speed.shares.values()) == pytest.approx(1)
    return speed


@pytest.mark.slow
def test_bench_names_the_stage_that_is_slow(tmp_path):
    def slowest(url, step):
        """On a busy machine, waiting for a core may rightly come first."""
        report = limit_of(url, workers=0, transforms=[step])
        stage = max(("reading", "decoding", "transforms", "user_code"), key=report.shares.get)
        assert report.limit in (stage, "contention")
        return stage

    split = make_folder_dataset(tmp_path, 2, (1200, 900))
    assert slowest(split, resize(8, interpolation="nearest")) in ("decoding", "transforms")
    assert slowest(split, {"type": "GaussianBlur", "kernel_size": 99, "sigma": 20}) == "transforms"
    with WebServer(split, delay=0.1) as server:
        assert slowest(server.url, {"type": "CenterCrop", "size": 8}) == "reading"


def test_bench_blames_a_slow_python_step_and_not_the_disk(small_split):
    def dawdle(sample):
        return busy(0.01) or sample

    speed = limit_of(small_split, workers=3, transforms=[dawdle])
    assert speed.limit in ("user_code", "contention") and speed.shares["reading"] < 0.05
    assert "dawdle" in str(speed) and "disk" not in str(speed)


def test_bench_counts_both_images_of_a_pair(tmp_path):
    shardforge.build(RECIPES / "willow.yaml", output=tmp_path, split="test")
    assert run_json("bench", tmp_path / "test", "--seconds", 0, "--batch-size", 3)["images"] == 6


def test_bench_takes_other_peoples_tars(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as tar:
        for number in range(3):
            tar.write({"__key__": str(number), "jpg": encoded(photo(40, 30)), "cls": number})
    assert run_json("bench", tmp_path / "a.tar", "--seconds", 0)["images"] == 3


def test_bench_explains_what_it_cannot_measure(tmp_path):
    split = make_folder_dataset(tmp_path, 2, loader={"drop_last": True})
    assert "cannot fill a step" in run("bench", split, code=1)
    assert "is not a device" in run("bench", split, "--device", "gpu", code=1)
    assert "images/s" in run("bench", split, "--seconds", 0, "--batch-size", 2)
