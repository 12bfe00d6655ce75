"""Single operations and rows with partners, written straight into a plan, against Pillow, OpenCV and NumPy.

Most plans are rendered by both backends.
"""

import importlib.util
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from gpu_support import DEVICE, launched_work
from jpeg_support import stored
from PIL import Image
from support import assert_same, encoded, photo, pillow_pixels

from shardforge.backends import cpu
from shardforge.backends.cpu import program
from shardforge.backends.gpu.trust import BackendChoice
from shardforge.backends.gpu.work import Work
from shardforge.imaging.buffers import BufferPool
from shardforge.imaging.stored import Codec
from shardforge.jit import address_of
from shardforge.plan import operations as O
from shardforge.plan.operations import Operation, packed
from shardforge.plan.passes import DECODE
from shardforge.plan.plan import Plan
from shardforge.plan.planes import Layer, PlannedPlanes
from shardforge.structures import RunLengthMasks
from shardforge.structures.images import Size
from shardforge.structures.records import PIXELS, STORED_IMAGE, Records

HAS_TRITON = importlib.util.find_spec("triton") is not None
FILTERS = (Image.NEAREST, Image.BILINEAR, Image.BICUBIC)
FILL = (9, 130, 250)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def plan_of(images, *steps):
    """`images` are arrays, which the caller keeps, or rows of STORED_IMAGE. Each step is (row, operation)."""
    entries = [(address_of(a), a.size, PIXELS, *a.shape[:2]) if isinstance(a, np.ndarray) else a for a in images]
    plan = Plan(Records(np.array(entries, STORED_IMAGE), [], lambda row: f"row {row}"), None)
    for rows, operation in steps:
        (plan.move if operation.height else plan.add)(np.atleast_1d(rows), operation)
    return plan


def program_of(plan, rows, threads=1):
    sizes = np.array([plan.size_of(row) for row in rows])
    ends = 3 * sizes.prod(axis=1).cumsum()
    canvases = np.zeros((len(rows), 5), np.int64)
    canvases[1:, 0], canvases[:, 1:3] = ends[:-1], sizes
    return cpu.Program(plan, np.array(rows), canvases, threads), ends[-1]


def rendered(plan, rows=(0,), on_gpu=True):
    made = cpu.images(plan, np.array(rows))
    if on_gpu and HAS_TRITON:
        work, (own, elements) = Work(torch.uint8), program_of(plan, rows)
        found = work.add_images([own], elements)
        launched_work(work)
        assert_same(found().cpu().numpy(), np.concatenate([each.ravel() for each in made]))
    return made


def changed(pixels, *operations, on_gpu=True):
    return rendered(plan_of([pixels], *((0, each) for each in operations)), on_gpu=on_gpu)[0]


def drawn(planes, *operations, fill=0):
    path = plan_of([noise(1, 1)], *((0, each) for each in operations)).operations[:, 0].copy()
    size, is_encoded = Size(operations[-1].height, operations[-1].width), isinstance(planes, RunLengthMasks)
    layers = [Layer(planes, np.arange(len(planes)), path, 0)]
    planned = PlannedPlanes(layers, (len(planes), *size), np.dtype(bool if is_encoded else "u1"), fill, cpu.draw_planes)
    if HAS_TRITON:
        work = Work(torch.uint8)
        found = work.add_planes([planned], size)
        launched_work(work)
        assert_same(found().cpu().numpy(), planned.draw().view(np.uint8))
    return planned.draw()


@pytest.mark.parametrize(("gain", "offset"), [(1, -31.7), (1.37, 0), (-1, 255), ((0.5, 1, 300), 2.5)])
def test_gains_truncate_as_numpy_does(gain, offset):
    pixels = noise(19, 23)
    expected = (pixels.astype(np.float32) * np.float32(gain) + np.float32(offset)).clip(0, 255).astype(np.uint8)
    assert_same(changed(pixels, Operation(O.LINEAR, amount=offset, terms=gain)), expected)
    below = changed(pixels, Operation(O.LINEAR, mode=128, amount=offset, terms=gain))
    assert_same(below, np.where(pixels < 128, expected, pixels))


@pytest.mark.parametrize("in_planes", [False, True])
@pytest.mark.parametrize("canvas_width", [64, 67])
@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(("width", "left", "right"), [(16, 16, 16), (23, 4, 1), (3, 0, 2), (1, 17, 0)])
def test_floats_fill_their_canvas_exactly_however_it_is_aligned(in_planes, canvas_width, scale, width, left, right):
    pixels, size = noise(5, width * scale), 3 * 12 * canvas_width
    small = np.asarray(Image.fromarray(pixels).resize((width, 5), Image.BILINEAR))
    padded = np.pad(small, ((2, 1), (left, right), (0, 0)), constant_values=9)[:, ::-1]
    expected = np.zeros((12, canvas_width, 3), np.float32)
    expected[:8, : padded.shape[1]] = padded * np.float32(1 / 255)
    steps = (
        Operation(O.SCALE, mode=1, height=5, width=width),
        Operation(O.PAD, mode=O.CONSTANT, left=left, top=2, height=8, width=padded.shape[1], fill=packed((9, 9, 9))),
        Operation(O.FLIP, mode=O.HORIZONTAL, height=8, width=padded.shape[1]),
    )
    plan, memory = plan_of([pixels], *((0, each) for each in steps)), torch.empty(size + 48).numpy()
    for start in (16, 17):
        memory[:] = -1
        own = cpu.Program(plan, np.array([0]), np.array([[start, 12, canvas_width, True, in_planes]]))
        own.run(own.parts[0], address_of(memory))
        assert_same(memory[start : start + size], (expected.transpose(2, 0, 1) if in_planes else expected).ravel())
        assert (np.delete(memory, slice(start, start + size)) == -1).all()


def test_no_bits_are_black_and_solarizing_all_inverts():
    pixels = noise(5, 7)
    assert not changed(pixels, Operation(O.POSTERIZE)).any()
    assert_same(changed(pixels, Operation(O.SOLARIZE)), ~pixels)
    assert_same(changed(pixels, Operation(O.SOLARIZE, amount=256)), pixels)


@pytest.mark.parametrize(
    ("gains", "shift"), [((1, 1, 1), 0), ((1.014, 1.7, 0.61), 0), ((1, 0.3, 1.4), -17), ((9, 1, 0.9), 2.6)]
)
def test_hsv_is_opencvs(gains, shift):
    pixels, levels = noise(512, 256), np.arange(256, dtype=np.float32)[:, None] * np.float32(gains)
    pixels[0], pixels[1, :, 1] = np.arange(256)[:, None], pixels[1, :, 0]
    levels[:, 0] = (levels[:, 0] + np.float32(shift % 180)) % 180
    hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), levels.clip(0, 255).astype(np.uint8)[None])
    operation = Operation(O.HSV, amount=shift, terms=gains)
    errors = changed(pixels, operation, on_gpu=False).astype(int) - cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    # OpenCV's last bit depends on the processor. With AVX2 it is ours.
    assert np.abs(errors).max() <= (0 if cv2.checkHardwareSupport(11) else 1)
    changed(pixels[:15, :201].copy(), operation)


WARPS = [
    (1, 0.27, 0, 0, 1, 0),
    (1, 0, 0, -0.3, 1, 0),
    (1, 0, -7.31, 0, 1, 0),
    (1, 0, 0, 0, 1, 4.5),
    (0.37, 0, -3.2, 0, 0.61, -2),
    (-2.3, 0, 99.1, 0, -1.7, 40),
    (1, 0, 500, 0, 1, 0),
    (0.9, -0.43, 11, 0.43, 0.9, -9),
]


@pytest.mark.parametrize("radius", [1, 2])
def test_warps_and_their_shortcuts_give_pillows_pixels(radius):
    for pixels in (noise(31, 53), noise(1, 3), noise(2, 1)):
        for inverse in WARPS:
            warp = Operation(O.AFFINE, 29, 70, mode=radius, fill=packed(FILL), inverse=inverse)
            expected = Image.fromarray(pixels).transform(
                (70, 29), Image.AFFINE, inverse, FILTERS[radius], fillcolor=FILL
            )
            assert_same(changed(pixels, warp, on_gpu=False), np.asarray(expected))
            assert_same(
                changed(pixels, warp, Operation(O.CROP, 9, 33, 20, 11), on_gpu=len(pixels) > 2),
                np.asarray(expected)[11:20, 20:53],
            )


PERSPECTIVES = [
    (1.6, 0.2, -14, 0.1, 1.5, -9, 0.004, 0.003),
    (1, 0, 0, 0, 1, 0, -0.004, 0),
    (-1, 0.1, 40, 0.3, -1, 8, -0.02, -0.001),  # The horizon is in view.
]


def perspective(numbers, radius=0):
    return Operation(
        O.PERSPECTIVE, 70, 131, mode=radius, fill=packed(FILL), inverse=numbers[:6], terms=(*numbers[6:], 1)
    )


@pytest.mark.parametrize("numbers", PERSPECTIVES)
def test_a_perspective_gives_pillows_pixels_masks_and_maps(numbers):
    def in_pillow(values, radius, fill):
        image = Image.fromarray(values)
        return np.asarray(image.transform((131, 70), Image.PERSPECTIVE, numbers, FILTERS[radius], fillcolor=fill))

    pixels = noise(60, 90)
    for radius in range(3):
        found = changed(pixels, perspective(numbers, radius), on_gpu=radius == PERSPECTIVES.index(numbers))
        assert_same(found, in_pillow(pixels, radius, FILL))
    labels, masks = pixels[None, :, :, 0].copy(), np.zeros((2, 60, 90), bool)
    masks[0, 5:20, 3:30] = masks[1, 50:, 70:] = True
    moves = Operation(O.FLIP, 60, 90, mode=O.VERTICAL), perspective(numbers), Operation(O.PAD, 70, 134, 3)
    expected = np.pad(in_pillow(labels[0, ::-1], 0, 255), [(0, 0), (3, 0)], constant_values=255)
    assert_same(drawn(labels, *moves, fill=255)[0], expected)
    expected = [in_pillow(each.view(np.uint8), 0, 0) > 0 for each in masks]
    assert_same(drawn(RunLengthMasks.from_array(masks), perspective(numbers)), np.array(expected))


def blended(own, partner, share):
    own, partner = np.float32(own), np.float32(partner)
    return (partner + np.float32(share) * (own - partner) + 0.5).astype(np.uint8)


def test_blends_and_pastes_nest_and_make_only_what_shows():
    images, stencil = [noise(37, 45, seed) for seed in range(3)], np.random.default_rng(0).random((37, 45)) < 0.3
    stencil[:9] = False
    bits = np.packbits(stencil, axis=None, bitorder="little")
    steps = [
        (2, Operation(O.SOLARIZE)),
        (1, Operation(O.BLEND, 37, 45, mode=2, amount=0.3)),
        (1, Operation(O.EQUALIZE)),
        (0, Operation(O.FLIP, 37, 45, mode=O.HORIZONTAL)),
        (0, Operation(O.PASTE, 37, 45, mode=1, fill=address_of(bits))),
        (2, Operation(O.FLIP, 37, 45, mode=O.VERTICAL)),
        (0, Operation(O.BLEND, 37, 45, mode=2, amount=0.55)),
    ]
    partner = changed(blended(images[1], ~images[2], 0.3), Operation(O.EQUALIZE), on_gpu=False)
    expected = blended(np.where(stencil[..., None], partner, images[0][:, ::-1]), ~images[2][::-1], 0.55)
    assert_same(rendered(plan_of(images, *steps))[0], expected)
    assert_same(rendered(plan_of(images, *steps, (0, Operation(O.CROP, 20, 19, 7, 3))))[0], expected[3:23, 7:26])


def test_two_warped_mosaics_blend():
    images, steps = [noise(8, 11, seed) for seed in range(8)], []
    steps.append((range(8), Operation(O.PLACE, 18, 24, np.tile([0, 11], 4), np.tile([0, 0, 8, 8], 2))))
    steps.append(([0, 4], Operation(O.JOIN, 18, 24, mode=np.array([1, 5]), fill=packed(FILL))))
    steps.append(([0, 4], Operation(O.AFFINE, 15, 17, mode=1, inverse=(1.3, 0, 1.2, 0, 1.3, -0.7))))
    first, second = rendered(plan_of(images, *steps), [0, 4])
    mixed = rendered(plan_of(images, *steps, (0, Operation(O.BLEND, 15, 17, mode=4, amount=0.4))))
    assert_same(mixed[0], blended(first, second, 0.4))


def test_a_partner_of_another_size_or_outside_the_plan_is_refused():
    images = [noise(4, 5), noise(4, 6)]
    for partner, problem in ((1, "one size"), (2, "not among")):
        with pytest.raises(ValueError, match=problem):
            rendered(plan_of(images, (0, Operation(O.BLEND, 4, 5, mode=partner))))


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_the_gpu_is_held_against_the_cpu_for_each_new_kind_of_pass():
    images, bits, slant = [noise(4, 5), noise(4, 5, 1)], np.full(3, 0x55, np.uint8), (1, 0.1, 0, 0, 1, 0)
    choice, device = BackendChoice("gpu", DEVICE, needs_pixels=False), torch.device(DEVICE)
    for operation in [
        Operation(O.LINEAR, terms=1.1),
        Operation(O.HSV, terms=0.9),
        Operation(O.BLEND, 4, 5, mode=1, amount=0.5),
        Operation(O.PASTE, 4, 5, mode=1, fill=address_of(bits)),
        Operation(O.AFFINE, 4, 5, mode=1, inverse=slant),
        Operation(O.AFFINE, 4, 5, mode=2, inverse=slant),
        Operation(O.PERSPECTIVE, 4, 5, mode=1, inverse=slant, terms=(0.1, 0, 1)),
    ]:
        for is_new in (True, False):
            work, (own, elements) = Work(torch.uint8), program_of(plan_of(images, (0, operation)), [0])
            work.add_images([own], elements)
            (staging := work.stage()).gather(BufferPool(0))
            with mock.patch.object(work, "equals", side_effect=work.equals) as equals:
                assert choice.render(work, staging, device) is not None
            assert equals.called == is_new


def test_a_stencil_hides_planes_on_one_side_of_it():
    labels, stencil = noise(40, 70)[None, :, :, 0].copy(), np.random.default_rng(1).random((40, 70)) < 0.5
    bits = np.packbits(stencil, axis=None, bitorder="little")
    flip, pad = Operation(O.FLIP, 40, 70, mode=O.HORIZONTAL), Operation(O.PAD, 43, 70, 0, 3)
    for side, shows in enumerate((~stencil, stencil)):
        found = drawn(labels, flip, Operation(O.PASTE, 40, 70, fill=address_of(bits), amount=side), pad, fill=7)
        assert_same(found[0, 3:], np.where(shows, labels[0, :, ::-1], np.uint8(7)))
        assert (found[0, :3] == 7).all()


VIEWS = [
    [Operation(O.CROP, 10, 12, 2, 3), Operation(O.SCALE, 7, 7, mode=2), Operation(O.HUE, amount=0.1)],
    [Operation(O.SATURATION, amount=0.5), Operation(O.CROP, 6, 9, 14, 8), Operation(O.SCALE, 9, 5, mode=3)],
    [Operation(O.CROP, 5, 5, 10, 6), Operation(O.BLUR, left=1, top=1, amount=1.0)],
    [Operation(O.SHARPNESS, amount=2.0), Operation(O.AFFINE, 3, 3, mode=1, inverse=(1, 0, 99, 0, 1, 0))],
]


@pytest.mark.parametrize("codec", [Codec.SEEKABLE_JPEG, Codec.JPEG])
def test_neighbours_that_read_one_image_decode_it_once(codec, monkeypatch):
    data = encoded(photo(32, 16), quality=20)
    files = [np.frombuffer(stored(data).data, np.uint8).copy() for _ in range(2)]
    entries = [(address_of(each), len(each), codec.value, 16, 32) for each in files for _ in VIEWS]
    plan = plan_of(entries, *(([row, row + 4], each) for row, view in enumerate(VIEWS) for each in view))
    expected = [changed(pillow_pixels(data).copy(), *view, on_gpu=False) for view in VIEWS]
    monkeypatch.setattr(program, "_SMALLEST_PART", 1)
    with mock.patch.object(program, "decode_whole", side_effect=program.decode_whole) as decode:
        assert_same(rendered(plan, range(8), on_gpu=False), expected * 2)
    own, _ = program_of(plan, range(8), threads=8)
    windows = own.passes[own.passes["kind"] == DECODE][["left", "top", "right", "bottom"]].tolist()
    assert (windows, decode.call_count) == (([], 2) if codec == Codec.JPEG else ([(2, 3, 23, 14)] * 2, 0))
    assert own.parts == [(0, 1), (1, 2)]
    assert_same(rendered(plan, [2, 0, 3, 1]), [expected[each] for each in (2, 0, 3, 1)])


class RandomTree:
    """Rows with partners and shared images, and what each gives when every operation is rendered whole and alone."""

    def __init__(self, seed):
        self.rng, self.images, self.steps, self.stencils = np.random.default_rng(seed), [], [], []
        self.stored = [noise(*self.size(), seed) for seed in range(2)]

    def size(self):
        return self.rng.integers(1, 40, 2).tolist()

    def new_rows(self, count):
        self.images += [self.stored[each] for each in self.rng.integers(2, size=count)]
        return range(len(self.images) - count, len(self.images))

    def apply(self, row, pixels, operation):
        self.steps.append((row, operation))
        return changed(pixels, operation, on_gpu=False)

    def fitted(self, row, depth, height, width):
        pixels = self.apply(row, self.grown(row, depth), Operation(O.PAD, 99, 99, 1, 2, fill=77))
        return self.apply(row, pixels, Operation(O.CROP, height, width, 2, 1))

    def grown(self, row, depth):
        rng, pixels = self.rng, self.images[row]
        for kind in rng.integers(9 if depth else 6, size=rng.integers(4)):
            (height, width), new, radius = pixels.shape[:2], self.size(), int(rng.integers(3))
            inverse = rng.normal((1, 0, 0, 0, 1, 0), (0.4, 0.3, 9) * 2) * (1, rng.integers(2), 1, rng.integers(2), 1, 1)
            alone = [
                Operation(O.CROP, (height + 1) // 2, (width + 1) // 2, width // 3, height // 2),
                Operation(O.AFFINE, *new, mode=radius, inverse=inverse),
                Operation(O.PERSPECTIVE, *new, mode=radius, inverse=inverse, terms=(0.01, -0.02, 1)),
                Operation(O.HSV, amount=5, terms=(1, 1.3, 0.8)),
                Operation(O.CONTRAST, amount=1.5),
                Operation(O.BLUR, left=2, top=1, amount=1.0),
            ]
            if kind < len(alone):
                pixels = self.apply(row, pixels, alone[kind])
            elif kind == 8:
                pixels = self.joined(row, pixels, depth - 1)
            else:
                (partner,) = self.new_rows(1)
                other, stencil = self.fitted(partner, depth - 1, height, width), rng.random((height, width)) < 0.5
                self.stencils.append(bits := np.packbits(stencil, axis=None, bitorder="little"))
                joining = Operation(O.BLEND + kind % 2, height, width, mode=partner, fill=address_of(bits), amount=0.4)
                self.steps.append((row, joining))
                pixels = np.where(stencil[..., None], other, pixels) if kind % 2 else blended(pixels, other, 0.4)
        return pixels

    def joined(self, row, pixels, depth):
        partners, (height, width) = self.new_rows(3), pixels.shape[:2]
        tiles = [pixels, *(self.fitted(each, depth, height // 2 + 1, 3) for each in partners)]
        canvas = np.full((height + 1, width + 10, 3), FILL, np.uint8)
        for each, tile, left in zip((row, *partners), tiles, (0, width, width + 3, width + 7)):
            canvas[: len(tile), left : left + tile.shape[1]] = tile
            self.steps.append((each, Operation(O.PLACE, *canvas.shape[:2], left)))
        self.steps.append((row, Operation(O.JOIN, *canvas.shape[:2], mode=partners[0], fill=packed(FILL))))
        return canvas


def test_random_trees_equal_their_operations_one_by_one():
    for seed in range(150):
        tree = RandomTree(seed)
        expected = [tree.grown(row, 2) for row in tree.new_rows(3)]
        assert_same(rendered(plan_of(tree.images, *tree.steps), range(3), on_gpu=seed < 3), expected)
