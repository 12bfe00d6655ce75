import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from support import assert_same, photo
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from shardforge import Compose, DataSample, InstanceData
from shardforge import transforms as T
from shardforge.errors import TransformError
from shardforge.transforms import Rng, Size

SIDES = st.integers(1, 70)
ANGLES = st.sampled_from([0, 45, 90, 180, 270, -90, 360]) | st.floats(-400, 400).map(lambda angle: round(angle, 3))
FILTERS = st.sampled_from(["nearest", "bilinear", "bicubic"])
CENTRES = st.none() | st.tuples(st.integers(-5, 40), st.integers(1, 40))
BOXES = np.float32([[5, 4, 30, 20], [40, 25, 61, 47], [20, 15, 35, 30]])


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@given(SIDES, SIDES, ANGLES, FILTERS, st.booleans(), CENTRES)
def test_rotation_gives_pillows_pixels_exactly(width, height, angle, interpolation, expand, centre):
    pixels, centre = noise(width, height), None if expand else centre
    step = T.RandomRotation((angle, angle), interpolation, expand, centre, fill=(9, 99, 199))
    resample = Image.Resampling[interpolation.upper()]
    expected = Image.fromarray(pixels).rotate(angle, resample, expand, centre, fillcolor=(9, 99, 199))
    assert_same(step({"image": pixels}).image, np.asarray(expected))


@given(SIDES, SIDES, ANGLES, st.sampled_from([1, 0.5, 0.7, 1.3, 3]), st.integers(-60, 60), FILTERS, CENTRES)
def test_affine_gives_torchvisions_pixels_exactly(width, height, angle, scale, slant, interpolation, centre):
    pixels, shear = noise(width, height), (slant, slant, slant / 2, slant / 2)
    step = T.RandomAffine((angle, angle), None, (scale, scale), shear, interpolation, 77, centre)
    mode = v2.InterpolationMode(interpolation)
    expected = F.affine(Image.fromarray(pixels), angle, [0, 0], scale, shear[1:3], mode, 77, centre)
    assert_same(step({"image": pixels}).image, np.asarray(expected))


@pytest.mark.parametrize("scale", [0.3, 0.7, 1.2, 2])
def test_scaling_alone_breaks_ties_as_pillow_does(scale):
    expected = F.affine(Image.fromarray(noise(210, 90)), 0, [0, 0], scale, [0, 0])
    assert_same(T.RandomAffine(0, scale=(scale, scale))({"image": noise(210, 90)}).image, np.asarray(expected))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomRotation", {"degrees": (30, 30)}),
        ("RandomRotation", {"degrees": (-100, -100), "center": (25, 20)}),
        ("RandomAffine", {"degrees": (20, 20), "scale": (1.2, 1.2), "shear": (10, 10, -5, -5)}),
    ],
)
def test_boxes_match_torchvision(name, options):
    boxes = getattr(v2, name)(**options)(tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(47, 61)))
    result = getattr(T, name)(**options)(DataSample(image=photo(61, 47), gt_instances=InstanceData(bboxes=BOXES)))
    visible = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    np.testing.assert_allclose(result.gt_instances.bboxes, boxes[visible].numpy(), atol=1e-3)


class Warp(T.Geometric):
    def __init__(self, *inverse):
        self.inverse = inverse

    def draw(self, size, rng):
        return [T.Affine(self.inverse, size)]


def test_area_stays_the_objects_own_and_loses_only_what_is_cut_off():
    sample = DataSample(image=photo(61, 47), gt_instances=InstanceData(bboxes=BOXES, area=np.float32([100, 200, 30])))
    assert T.RandomRotation((45, 45), expand=True)(sample).gt_instances.area == pytest.approx([100, 200, 30])
    assert T.RandomAffine(0, scale=(0.5, 0.5))(sample).gt_instances.area == pytest.approx([25, 50, 7.5])
    assert Warp(1, 0, 30, 0, 1, 0)(sample).gt_instances.area == pytest.approx([200, 10])


@pytest.mark.parametrize("inverse", [(1, 2, 0, 2, 4, 0), (1, 0, np.nan, 0, 1, 0)])
def test_a_matrix_that_cannot_be_inverted_is_refused(inverse):
    with pytest.raises(TransformError, match="inverted"):
        Warp(*inverse)({"image": photo(9, 9)})


@pytest.mark.parametrize(
    "inverse",
    [(0.83, 0.31, -20.2, -0.27, 0.91, 40.1), (1, 0.3, -9, 0, 1, 0), (1, 0, 0, 0.3, 1, -9), (1, 0, 0.5, 0, 1, 1e-9)],
)
@pytest.mark.parametrize("levels", [(0, 255), (127, 128), (200, 200, 200, 200, 200, 201), range(256)])
def test_bicubic_is_pillows_where_a_result_is_all_but_a_whole_number(inverse, levels):
    """Floats alone would give some of these values one level off."""
    pixels = np.random.default_rng(0).choice(np.uint8(levels), (400, 500, 3))
    expected = Image.fromarray(pixels).transform((500, 400), Image.AFFINE, inverse, Image.BICUBIC)

    class Bicubic(T.Geometric):
        def draw(self, size, rng):
            return [T.Affine(inverse, size, interpolation="bicubic")]

    assert_same(Bicubic()({"image": pixels}).image, np.asarray(expected))


@pytest.mark.parametrize("interpolation", ["nearest", "bicubic"])
def test_a_matrix_that_points_far_outside_gives_the_fill(interpolation):
    step = T.RandomAffine((10, 10), scale=(1e-12, 1e-12), interpolation=interpolation, fill=7)
    assert (step({"image": photo(40, 30)}).image == 7).all()


def test_draws_follow_torchvisions_distribution():
    pytest.importorskip("torchvision", "0.21")  # For make_params
    torch.manual_seed(0)
    options = {"degrees": 40, "translate": (0.1, 0.3), "scale": (0.5, 2), "shear": (-10, 30, 0, 15)}
    ours, reference, image = T.RandomAffine(**options), v2.RandomAffine(**options), torch.empty(3, 50, 80)
    drawn = (reference.make_params([image]) for _ in range(2000))
    theirs = [F._geometry._get_inverse_affine_matrix([40, 25], **each) for each in drawn]
    mine = [ours.draw(Size(50, 80), Rng(n))[0].inverse for n in range(2000)]
    for pair in zip(zip(*mine), zip(*theirs)):
        assert ks_2samp(*pair).pvalue > 0.001
    shifts = [T.RandomAffine(0, (0.1, 0.04)).draw(Size(50, 80), Rng(n))[0].inverse for n in range(500)]
    assert {each[2] for each in shifts} == set(range(-8, 9)) and {each[5] for each in shifts} == set(range(-2, 3))

    turns = [T.RandomRotation((0, 270)).draw(Size(9, 9), Rng(n))[0].inverse for n in range(2000)]
    angles = [v2.RandomRotation((0, 270)).make_params([])["angle"] for _ in range(2000)]
    assert ks_2samp([np.degrees(np.arctan2(each[3], each[0])) % 360 for each in turns], angles).pvalue > 0.001


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "RandomRotation", "degrees": -5},
        {"type": "RandomRotation", "degrees": [30, 10]},
        {"type": "RandomRotation", "degrees": 5, "interpolation": "lanczos"},
        {"type": "RandomRotation", "degrees": 5, "expand": True, "center": [0, 0]},
        {"type": "RandomAffine", "degrees": 0, "translate": [2, 0]},
        {"type": "RandomAffine", "degrees": 0, "scale": [0, 1]},
        {"type": "RandomAffine", "degrees": 0, "shear": 90},
        {"type": "RandomAffine", "degrees": 0, "shear": [1, 2, 3]},
        {"type": "RandomAffine", "degrees": 0, "shear": [0, 0, 5, 1]},
        {"type": "RandomAffine", "degrees": 0, "fill": 256},
    ],
    ids=str,
)
def test_impossible_parameters_fail_at_once(spec):
    with pytest.raises(ValueError, match=spec["type"]):
        Compose([spec])
