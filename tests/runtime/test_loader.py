import gc
import json
import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
import webdataset
from support import REPOSITORY, assert_same, keys_of, our_threads
from torch.utils.data import DataLoader

import shardforge
from shardforge import transforms as T
from shardforge.collate import Classification, Detection
from shardforge.errors import LoaderError, TransformError


@pytest.fixture
def train(imagenet_shards):
    small = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.Normalize()]
    return lambda size=5, **options: shardforge.loader(
        imagenet_shards / "train", size, **{"transforms": small} | options
    )


def test_the_recipes_defaults_apply_and_arguments_override_them(imagenet_shards):
    loader = shardforge.loader(imagenet_shards / "train", 20)
    batches = list(loader)
    assert isinstance(loader, webdataset.DataPipeline) and loader.classes == ["disc", "star", "triangle"]
    assert [len(batch["key"]) for batch in batches] == [20, 20, 8] and len(loader) == 3
    image, target = batches[0]["image"], batches[0]["target"]
    assert image.shape == (20, 3, 224, 224) and image.dtype == torch.float32 and image.is_contiguous()
    assert target.dtype == torch.int64 and [loader.classes[n] for n in target] == [
        k.split("/")[1] for k in batches[0]["key"]
    ]
    stored = shardforge.Dataset(imagenet_shards / "train").keys()
    assert keys_of(batches) != stored == keys_of(shardforge.loader(imagenet_shards / "train", 20, shuffle=False))
    assert len(shardforge.loader(imagenet_shards / "train", 20, drop_last=True)) == 2


def test_workers_and_batch_size_change_no_pixel(train):
    expected = list(train(num_workers=0))
    for workers in (1, 7):
        assert_same(list(train(num_workers=workers)), expected)
    assert_same(next(iter(train(48)))["image"], torch.cat([batch["image"] for batch in expected]))


def test_each_pass_is_a_new_epoch_however_the_last_one_ended(train):
    loader = train()
    first = list(islice(loader, len(loader)))
    second = next(iter(loader))
    third = list(loader)
    assert sorted(keys_of(first)) == sorted(keys_of(third)) and keys_of(first) != keys_of(third)
    for epoch, expected in ((1, second), (0, first[0]), (0, first[0]), (2, third[0])):
        loader.sampler.set_epoch(epoch)
        assert_same(next(iter(loader)), expected)
    assert keys_of(train(seed=1)) != keys_of(first)


def test_resuming_at_any_step_gives_the_remaining_batches(train):
    loader = train(11)
    steps = [(batch, json.dumps(loader.state_dict())) for _ in range(2) for batch in loader]
    for done, (_, state) in enumerate(steps[:-1], start=1):
        resumed = train(11)
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(done // 5)
        assert_same(list(resumed), [batch for batch, _ in steps[done : (done // 5 + 1) * 5]])
    with pytest.raises(LoaderError, match="seed was 0 and is now 3"):
        train(seed=3).load_state_dict(loader.state_dict())


def test_ranks_share_an_epoch(train, monkeypatch):
    loaders = [train(4) for _ in range(5)]
    monkeypatch.setenv("WORLD_SIZE", "5")
    with pytest.raises(LoaderError, match="rank is unknown"):
        len(loaders[0])
    keys = []
    for rank, loader in enumerate(loaders):
        monkeypatch.setenv("RANK", str(rank))
        assert len(loader) == 3
        keys += keys_of(loader)
    assert len(set(keys)) == len(keys) == 45


def test_pad_last_marks_what_it_adds(train):
    batches = [batch for rank in range(5) for batch in train(4, shuffle=False, pad_last=True, rank=rank, world_size=5)]
    real = [key for batch in batches for key, valid in zip(batch["key"], batch["valid"]) if valid]
    assert len(batches) == 15 and len(set(real)) == len(real) == 48


def test_batches_that_are_kept_are_never_overwritten(imagenet_shards):
    loader = shardforge.loader(imagenet_shards / "train", 2)
    kept = [(batch["image"][1, 0], batch["image"][1, 0].clone()) for _ in range(2) for batch in loader]
    assert all(torch.equal(view, copy) for view, copy in kept)
    assert len({batch["image"].data_ptr() for batch in loader}) <= 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_types_and_memory_formats(coco_shards, dtype, memory_format):
    batch = next(
        iter(shardforge.loader(coco_shards / "val", 8, transforms=[], dtype=dtype, memory_format=memory_format))
    )
    assert batch["image"].dtype == dtype and batch["image"].is_contiguous(memory_format=memory_format)
    for image, sample in zip(batch["image"], shardforge.Dataset(coco_shards / "val")):
        expected = torch.zeros(image.shape)
        expected[:, : sample.img_shape[0], : sample.img_shape[1]] = torch.from_numpy(sample.image).permute(2, 0, 1)
        torch.testing.assert_close(image, (expected if dtype == torch.uint8 else expected / 255).to(dtype))


def test_a_users_fields_are_collated(train):
    def add(sample, rng):
        assert sample["image"].shape == (8, 8, 3) and sample.img_shape == (8, 8)
        extras = {"noise": rng.random(2), "name": sample.key, "ragged": np.arange(sample.gt_label), "sub": {"n": 1.5}}
        return {**sample, **extras}

    batch = next(iter(train(16, transforms=[T.Resize((8, 8)), add])))
    assert batch["noise"].shape == (16, 2) and len(batch["noise"].unique()) == 32 and batch["name"] == batch["key"]
    assert [len(each) for each in batch["ragged"]] == batch["target"].tolist() and batch["sub"]["n"].tolist() == [
        1.5
    ] * 16


def test_a_step_after_normalize_and_a_plain_collate_get_real_pixels(train):
    steps = [T.Resize((8, 8)), T.Normalize()]
    expected = next(iter(train(transforms=steps)))["image"]
    negated = next(iter(train(transforms=[*steps, lambda sample: {**sample, "image": -sample["image"]}])))
    assert_same(negated["image"], -expected)
    assert_same(
        next(iter(train(transforms=steps, collate=lambda batch: torch.stack([s.image for s in batch])))), expected
    )


@pytest.mark.parametrize("workers", [0, 3])
def test_an_exception_reaches_the_loop_after_the_batches_before_it(train, workers):
    culprit = keys_of(train())[12]

    def fail(sample):
        if sample.key == culprit:
            raise ZeroDivisionError("mine")
        return sample

    delivered = []
    with pytest.raises(ZeroDivisionError, match=culprit):
        delivered.extend(train(transforms=[T.Resize((8, 8)), fail], num_workers=workers))
    assert len(delivered) == 2 and not our_threads()


def test_no_thread_outlives_a_pass(train):
    loader = train(num_workers=4)
    for _ in loader:
        assert len(our_threads()) == 4
        break
    assert not our_threads()

    held = iter(loader)
    for _ in range(len(loader)):
        next(held)
    assert not our_threads()

    with loader:
        held = iter(loader)
        next(held)
    assert not our_threads()
    with pytest.raises(LoaderError, match="closed"):
        next(held)

    cycle = [iter(train())]
    cycle += [cycle, next(cycle[0])]
    del cycle
    gc.collect()
    assert not our_threads()


@pytest.mark.slow
def test_a_program_can_end_in_the_middle_of_a_pass(imagenet_shards):
    script = f"import shardforge; held = iter(shardforge.loader({str(imagenet_shards / 'train')!r}, 8)); next(held)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [lambda sample: None]}, "offline"),
        ({"transforms": []}, "cannot share a batch"),
        ({"dtype": torch.uint8}, "without Normalize"),
        ({"dtype": torch.int32}, "dtype"),
        ({"collate": "Detection"}, "gt_instances"),
        ({"size": 0}, "batch_size"),
        ({"size": 49, "drop_last": True}, "48 items"),
        ({"rank": 2, "world_size": 2}, "Rank 2"),
    ],
)
def test_impossible_requests_are_explained(train, options, message):
    with pytest.raises((LoaderError, TransformError), match=message):
        list(train(**options))


def test_dataset_by_index_and_key(coco_shards):
    dataset = shardforge.Dataset(coco_shards / "val")
    last = dataset[-1]
    assert last.image.dtype == np.uint8 and last.image.shape == (*last.img_shape, 3) and last.image.flags.writeable
    assert_same(pickle.loads(pickle.dumps(dataset))[last.key], last)
    with pytest.raises(IndexError):
        dataset[8]
    with pytest.raises(KeyError, match=last.key):
        dataset[last.key + "g"]


def test_dataset_in_a_stock_data_loader_gives_the_loaders_batches(coco_shards):
    url = coco_shards / "val"
    dataset = shardforge.Dataset(url, shardforge.Dataset(url).recipe_transforms)
    assert_same(list(DataLoader(dataset, 4, collate_fn=Detection(32), num_workers=1)), list(shardforge.loader(url, 4)))


def test_dataset_draws_differ_by_epoch_and_follow_torchs_seed(imagenet_shards):
    dataset = shardforge.Dataset(imagenet_shards / "train", [T.RandomResizedCrop(16)])
    batches, epochs = DataLoader(dataset, 48, collate_fn=Classification(), num_workers=1), []
    for reseed in (True, False, True):
        if reseed:
            torch.manual_seed(0)
        epochs.append(next(iter(batches))["image"])
    assert torch.equal(epochs[0], epochs[2]) and not torch.equal(epochs[0], epochs[1])


@pytest.mark.slow
def test_the_training_scripts_loss_falls(imagenet_shards):
    command = [sys.executable, REPOSITORY / "scripts/train_classifier.py", imagenet_shards / "train"]
    losses = [float(line.split()[3]) for line in subprocess.check_output(command, text=True).splitlines()]
    assert losses[-1] < 0.5 * losses[0]
