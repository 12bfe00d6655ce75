"""Batches made as a whole equal those made sample by sample, which other tests hold against Pillow and torchvision."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, build_split, encoded, photo
from web_server import WebServer

import shardforge
from shardforge import transforms as T
from shardforge.collate.images import ImageFormat
from shardforge.errors import ShardError, TransformError
from shardforge.imaging import many
from shardforge.runtime import loader as runtime_loader
from shardforge.runtime.whole_batch import WholeBatches
from shardforge.shards import safe_pickle
from shardforge.shards.labelled import keys_and_labels
from shardforge.shards.reader import ShardReader
from shardforge.structures import DataSample
from shardforge.transforms.rng import ManyRngs, Rng

FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.3)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Every codec, and shapes from slivers to squares."""
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    sizes = [(24, 24), (200, 3), (2, 90), (700, 600), (1, 1), *rng.integers(8, 120, (45, 2)).tolist()]
    for number, size in enumerate(sizes):
        pixels = photo(*size, seed=number) if number % 5 < 4 else photo(*size) // 128 * 0 + number
        options = [{}, {"subsampling": 0}, {"progressive": True}, {"format": "PNG"}, {"format": "PNG"}][number % 5]
        (root / f"é{number % 3}").mkdir(exist_ok=True)
        (root / f"é{number % 3}" / f"{number}.jpg").write_bytes(encoded(pixels, **options))
    return root


def built(images, folder, **split):
    return build_split(images, folder, {"type": "ImageFolder"}, store={"max_shard_bytes": 60_000}, **split).url


@pytest.fixture(scope="module")
def split(images, tmp_path_factory):
    url = built(images, tmp_path_factory.mktemp("shards"))
    assert set(ShardReader(url).rows(np.arange(50))["codec"].tolist()) == {0, 1, 2, 3}
    return url


def check(url, is_whole, **options):
    options = {"batch_size": 20, "shuffle": True, "seed": 5, "num_workers": 2} | options
    with mock.patch.object(WholeBatches, "of", lambda *arguments: None):
        one_by_one = shardforge.loader(url, **options)
    loader = shardforge.loader(url, **options)
    for _ in range(3):
        expected = list(one_by_one)
        with mock.patch.object(safe_pickle, "loads", wraps=safe_pickle.loads) as unpickling:
            batches = list(loader)
        assert unpickling.called != is_whole
        assert_same(batches, expected)
        assert [list(batch) for batch in batches] == [list(batch) for batch in expected]


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(24), *FLIPS, T.Normalize()],
        [*FLIPS, T.RandomResizedCrop((9, 33), (0.5, 1), (0.9, 1.1), "lanczos")],
        [T.RandomResizedCrop(17, interpolation="nearest"), *FLIPS],
        [T.RandomCrop(32, 4, pad_if_needed=True, fill=(1, 2, 3)), *FLIPS, T.Normalize()],
        [T.Pad(300), *FLIPS, T.RandomCrop(16)],
        [T.Compose([T.Resize(24, "bicubic"), T.CenterCrop(20)]), T.Normalize()],
        [T.Resize(24, max_size=40), *FLIPS, T.CenterCrop((31, 18))],
        [T.Resize(None, max_size=24), T.RandomCrop(24, pad_if_needed=True)],
        [T.Resize((24, 24)), T.Pad((1, 2))],
    ],
)
def test_geometric_steps_give_the_same_batches(split, steps):
    check(split, True, transforms=steps)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "uint8", "batch_size": 1},
        {"batch_size": 600},
        {"dtype": "bfloat16", "memory_format": "channels_last"},
        {"rank": 1, "world_size": 3, "pad_last": True},
        {"shuffle": False, "num_workers": 0},
        {"group_by_aspect_ratio": True},
        {"batch_transforms": [T.CutMix()]},
    ],
)
def test_so_do_the_loaders_options(split, options, monkeypatch):
    monkeypatch.setattr(many, "_PART_BYTES", 30_000)
    check(split, True, transforms=[T.RandomResizedCrop(16), *FLIPS], **options)


def test_scaling_left_to_the_device_gives_the_same_floats(split, monkeypatch):
    loader = shardforge.loader(split, 20, transforms=[T.RandomResizedCrop(16), T.Normalize()])
    expected = list(loader)
    loader.set_epoch(0)
    monkeypatch.setattr(runtime_loader, "ImageFormat", lambda dtype, layout, _: ImageFormat(dtype, layout, True))
    assert_same(list(loader), expected)


def test_remote_shards_that_were_resized_offline_give_the_same_batches(images, tmp_path):
    with WebServer(built(images, tmp_path / "shards", offline=[T.Resize((20, 30)), T.CenterCrop(18)])) as server:
        check(server.url, True, transforms=[])
        check(server.url, True, transforms=FLIPS, cache_dir=tmp_path / "cache")


class OwnCrop(T.CenterCrop):
    def draw(self, size, rng):
        return [T.Scale(T.Size(8, 8))] if size.width > 0 else []


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(30), T.RandomResizedCrop(16)],
        [T.Pad(2), T.Resize((8, 8))],
        [T.RandomCrop(8, 8, padding_mode="edge")],
        [*FLIPS, T.Resize((8, 8), "nearest")],
        [OwnCrop(8)],
    ],
)
def test_other_steps_go_sample_by_sample(split, steps):
    check(split, False, transforms=steps)


def test_so_do_samples_with_more_fields(images, tmp_path):
    def weigh(sample):
        sample["weight"] = 0.5
        return sample

    url = built(images, tmp_path, offline=[weigh])
    check(url, False, transforms=[T.Resize((8, 8))])
    assert torch.equal(
        next(iter(shardforge.loader(url, 16, transforms=T.Resize((8, 8)))))["weight"], torch.full((16,), 0.5)
    )


def test_faults_are_named_as_usual(split, images, tmp_path):
    for steps, message in (([], "cannot share a batch"), ([T.RandomCrop(30)], r"from an image of \d+×\d+\. Set")):
        with pytest.raises(TransformError, match=message):
            list(shardforge.loader(split, 20, transforms=steps))
    with open(f"{(url := built(images, tmp_path))}/shard-000001.tar", "r+b") as shard:
        shard.seek(100)
        shard.write(b"x")
    with pytest.raises(ShardError, match="does not match its checksum"):
        list(shardforge.loader(url, 20, transforms=T.Resize((8, 8))))


@given(st.lists(st.tuples(st.integers(1, 2**32 - 1), st.integers(0, 15)), max_size=30), st.integers(0, 2**70))
def test_many_streams_draw_what_each_does_alone(draws, seed):
    items = [0, 7, 10**9, 7 << 40]
    many, alone = ManyRngs(seed, 3, items), [Rng(seed, 3, item) for item in items]
    for count, bits in draws:
        wanted = np.array([bits >> row & 1 for row in range(4)], bool)
        drawn = many.only(wanted).integers(2, 2 + count)[wanted].tolist()
        assert drawn == [rng.integers(2, 2 + count) for rng, is_wanted in zip(alone, wanted) if is_wanted]
        assert many.uniform(1, 3).tolist() == [rng.uniform(1, 3) for rng in alone]


@given(st.text(max_size=300), st.integers(-3, 2**33) | st.integers(0, 70_000), st.data())
def test_a_recognised_pickle_holds_what_unpickling_gives(key, label, data):
    meta = {"ori_shape": (70_000, 300), "img_shape": (1, 2), "key": key}
    pickled = bytearray(safe_pickle.dumps(DataSample(metainfo=meta, gt_label=label)))
    is_ordinary = len(key.encode()) < 256 and 0 <= label < 2**31
    assert keys_and_labels(pickled, [0], [len(pickled)]) == (([key], [label]) if is_ordinary else None)
    pickled[data.draw(st.integers(11, len(pickled) - 1))] = data.draw(st.integers(0, 255))
    if found := keys_and_labels(b"." + pickled + b".", [1], [1 + len(pickled)]):
        sample = pickle.loads(pickled)
        assert found == ([sample.key], [sample.gt_label])
