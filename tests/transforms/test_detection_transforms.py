import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from support import RECIPES, assert_same, photo, planned
from torchvision import tv_tensors
from torchvision.transforms import v2

import shardforge
from shardforge import DataSample, InstanceData
from shardforge import transforms as T
from shardforge.errors import TransformError
from shardforge.structures import RunLengthMasks
from shardforge.transforms import Rng, Size

SIZE = Size(60, 100)
BOXES = np.float32([[5, 4, 45, 40], [50, 25, 100, 60], [0, 0, 8, 6]])
DRAWS = 1500


def torchvision_draws(transform):
    torch.manual_seed(0)
    inputs = [torch.empty(3, *SIZE), tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE)]
    return [transform.make_params(inputs) for _ in range(DRAWS)]


def assert_same_distribution(ours, theirs):
    for mine, reference in zip(zip(*ours), zip(*theirs), strict=True):
        assert ks_2samp(mine, reference).pvalue > 0.001


def sample(boxes=BOXES):
    masks = np.zeros((len(boxes), *SIZE), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int)):
        mask[top:bottom, left:right] = True
    instances = InstanceData(bboxes=boxes, labels=np.arange(len(boxes)), masks=RunLengthMasks.from_array(masks))
    return DataSample(image=photo(*SIZE[::-1]), gt_instances=instances)


def test_scale_jitter():
    pytest.importorskip("torchvision", "0.21")  # For make_params
    ours = [T.ScaleJitter((300, 120)).draw(SIZE, Rng(n))[0].size for n in range(DRAWS)]
    assert_same_distribution(ours, [each["size"] for each in torchvision_draws(v2.ScaleJitter((300, 120)))])
    expected = v2.ScaleJitter((300, 120), (0.75, 0.75))(Image.fromarray(sample().image))
    assert_same(T.ScaleJitter((300, 120), (0.75, 0.75))(sample()).image, np.asarray(expected))


def test_zoom_out():
    pytest.importorskip("torchvision", "0.21")  # For make_params
    borders = [T.RandomZoomOut(p=1).draw(SIZE, Rng(n))[0] for n in range(DRAWS)]
    ours = [(each.left, each.top, each.right, each.bottom) for each in borders]
    assert_same_distribution(ours, [each["padding"] for each in torchvision_draws(v2.RandomZoomOut())])
    assert np.mean([len(T.RandomZoomOut(p=0.2).draw(SIZE, Rng(n))) for n in range(DRAWS)]) == pytest.approx(
        0.2, abs=0.04
    )
    result = T.RandomZoomOut(fill=(1, 2, 3), p=1)(sample(), Rng(0))
    assert_same(result.image, np.asarray(v2.Pad(ours[0], fill=(1, 2, 3))(Image.fromarray(sample().image))))
    assert_same(result.gt_instances.bboxes, BOXES + np.float32(ours[0][:2] * 2))


def iou_crops(step, count, seed=0):
    """For each row: its crop and which boxes it keeps, or None."""
    plan = planned(step, count, SIZE, seed, gt_instances=InstanceData(bboxes=BOXES))
    (table,) = plan.tables()
    return [
        (T.Crop(left, top, Size(height, width)), np.isin(range(3), table.places[table.rows == row])) if kind else None
        for row, (kind, height, width, left, top, *_) in enumerate(plan.operations[0].tolist())
    ]


@pytest.mark.slow
def test_iou_crop_draws_as_torchvision_does():
    pytest.importorskip("torchvision", "0.21")  # For make_params
    ours = iou_crops(T.RandomIoUCrop(), DRAWS)
    theirs = torchvision_draws(v2.RandomIoUCrop())
    assert ours.count(None) / DRAWS == pytest.approx(sum(not each for each in theirs) / DRAWS, abs=0.05)
    assert_same_distribution(
        [(crop.left, crop.top, *crop.size, kept.sum()) for crop, kept in filter(None, ours)],
        [(d["left"], d["top"], d["height"], d["width"], d["is_within_crop_area"].sum()) for d in filter(None, theirs)],
    )


def test_iou_crop_gives_torchvisions_result_for_the_same_draw():
    pytest.importorskip("torchvision", "0.21")  # For make_params
    step, reference = T.RandomIoUCrop(sampler_options=[0.1]), v2.RandomIoUCrop()
    for seed in range(10):
        ((crop, kept),) = iou_crops(step, 1, seed)
        drawn = {"left": crop.left, "top": crop.top, **crop.size._asdict(), "is_within_crop_area": torch.tensor(kept)}
        boxes = reference.transform(tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE), drawn)
        masks = reference.transform(tv_tensors.Mask(sample().gt_instances.masks.to_array()), drawn)
        result = step(sample(), Rng(seed))
        assert_same(result.gt_instances.bboxes, boxes[kept].numpy())
        assert_same(result.gt_instances.masks, masks[kept].numpy())
        assert_same(result.image, np.asarray(reference.transform(Image.fromarray(sample().image), drawn)))


def test_a_crop_that_can_never_succeed_leaves_the_image():
    assert T.RandomIoUCrop(sampler_options=[0.99])(sample(BOXES[2:])).image.shape[:2] == SIZE


def test_sanitize_keeps_what_torchvision_keeps():
    boxes = np.float32(
        [[5, 4, 45, 40], [1, 1, 2.5, 30], [3, 3, 6, 6], [90, 50, 110, 60], [9, 9, 8, 20], [0, 0, 100, 60]]
    )
    _, kept = v2.functional.sanitize_bounding_boxes(torch.tensor(boxes), "XYXY", SIZE, min_size=2, min_area=10)
    result = T.SanitizeBoundingBoxes(2, 10)(sample(boxes)).gt_instances
    assert result.labels.tolist() == kept.nonzero()[:, 0].tolist() == [0, 5] and len(result.masks) == 2


@pytest.mark.parametrize(
    "step", [T.RandomIoUCrop(), T.SanitizeBoundingBoxes(), T.RandomZoomOut(p=1), T.ScaleJitter(50)], ids=repr
)
def test_samples_with_no_instances(step):
    result = step(sample(BOXES[:0]), Rng(1))
    assert result.gt_instances.masks.shape == (0, *result.image.shape[:2])


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """The stick figures with masks and keypoints, and a label map of where they are."""

    def add_map(sample):
        sample.gt_sem_seg = sample.gt_instances.masks.any(axis=0).astype(np.uint8)
        return sample

    overrides = {"splits.train.source.masks": True, "splits.train.offline": [add_map]}
    output = tmp_path_factory.mktemp("people")
    return shardforge.build(RECIPES / "coco-keypoints.yaml", output=output, split="train", overrides=overrides)[
        "train"
    ].url


def test_mosaic_equals_four_resized_images_pasted_by_pillow(people):
    stored = list(shardforge.Dataset(people))
    result = shardforge.Dataset(people, [T.Mosaic((100, 120), center_range=(0.8, 0.8))])[0]

    def pasted(sample, quarter):
        ratio = min(120 / sample.image.shape[1], 100 / sample.image.shape[0])
        tile = Image.fromarray(sample.image).resize([int(side * ratio) for side in sample.image.shape[1::-1]], 2)
        canvas = Image.new("RGB", (240, 200), (114, 114, 114))
        canvas.paste(tile, (96 - tile.width * (quarter % 2 == 0), 80 - tile.height * (quarter < 2)))
        return np.asarray(canvas)

    assert result.image.shape == (200, 240, 3) and result.key == stored[0].key
    for quarter, place in enumerate([np.s_[:80, :96], np.s_[:80, 96:], np.s_[80:, :96], np.s_[80:, 96:]]):
        candidates = stored if quarter else stored[:1]
        assert any(np.array_equal(pasted(each, quarter)[place], result.image[place]) for each in candidates)


def test_mosaic_annotations_lie_on_their_pixels_for_any_worker_count(people):
    steps = [T.Mosaic(320, transforms=[T.RandomHorizontalFlip()]), T.RandomSizeCrop(500, 640)]
    samples, again = (
        [
            each
            for batch in shardforge.loader(people, 4, transforms=steps, collate=list, num_workers=n)
            for each in batch
        ]
        for n in (0, 3)
    )
    assert_same(samples, again)
    assert np.mean([len(each.gt_instances) for each in samples]) > 2
    for each in samples:
        instances, covered = each.gt_instances, each.gt_instances.masks.any(axis=0)
        assert np.array_equal(covered, each.gt_sem_seg == 1)
        assert (each.image[each.gt_sem_seg == 255] == 114).all()
        torso = np.abs(each.image.astype(int) - (40, 160, 120)).max(axis=2) < 12
        assert (torso & covered).sum() >= 0.9 * torso.sum()
        for (left, top, right, bottom), mask, keypoints in zip(instances.bboxes, instances.masks, instances.keypoints):
            rows, columns = np.nonzero(mask)
            assert ((columns > left - 3) & (columns < right + 2) & (rows > top - 3) & (rows < bottom + 2)).all()
            x, y, visibility = keypoints[0]
            assert not visibility or mask[min(int(y), mask.shape[0] - 1), min(int(x), mask.shape[1] - 1)]


def test_mosaic_says_when_it_cannot_work(people, imagenet_shards):
    for url, steps, message in (
        (people, [T.RandomHorizontalFlip(1), T.Mosaic()], "first step"),
        (people, [lambda sample: sample, T.Mosaic()], "first step"),
        (imagenet_shards / "train", [T.Mosaic()], "CutMix"),
    ):
        with pytest.raises(TransformError, match=message):
            shardforge.Dataset(url, steps)[0]
    with pytest.raises(TransformError, match="loader"):
        T.Mosaic()(sample())
