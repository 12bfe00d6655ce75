"""From a mask file to a class number for every pixel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardforge.errors import ImageError
from shardforge.imaging.decode import Picture, decode_label_map, turn_upright
from shardforge.sources.base import Entry, blame, read_file
from shardforge.sources.orientation import Exif, annotated_pixels
from shardforge.sources.values import digest_of
from shardforge.structures import DataSample

IGNORED, _UNKNOWN = -1, -2


@dataclass
class Coding:
    """The class number, or IGNORED, that each grey level or palette index and each colour (0xRRGGBB) stands for.

    `doubts_255` refuses a mask of only 0 and 255, where 255 more likely means the object than "ignore".
    """

    levels: dict[int, int]
    colours: dict[int, int]
    doubts_255: bool = False

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self)

    def labels_of(self, values: np.ndarray, labels: Sequence[int], ignore_index: int) -> np.ndarray:
        """Return [H,W] recipe-wide class numbers, uint8 if they fit."""
        codes, are_colours = codes_of(values, grey_is_colour=bool(self.colours))
        meanings = self.colours if are_colours else self.levels
        present = np.flatnonzero(np.bincount(codes.ravel())) if codes.dtype.itemsize < 4 else np.unique(codes)
        numbers = [meanings.get(code, _UNKNOWN) for code in present.tolist()]
        if _UNKNOWN in numbers:
            code = present[numbers.index(_UNKNOWN)]
            y, x = divmod(int((codes == code).argmax()), codes.shape[1])
            found = f"colour #{code:06x}" if are_colours else f"value {code}"
            raise ValueError(f"the {found}, first at x={x}, y={y}, stands for no class. List it in `classes`")
        if self.doubts_255 and present[-1] == 255 and set(present) <= {0, 255}:
            raise ValueError(
                "it holds only 0 and 255, and 255 would be ignored. In the source MaskFolder, write the classes as "
                "{0: background, 255: object} if 255 is the object, or else set `ignore: [255]`"
            )
        dtype = np.uint8 if ignore_index == 255 else np.int32
        table = np.array([ignore_index if each == IGNORED else labels[each] for each in numbers], dtype)
        if codes.dtype.itemsize >= 4:
            return table[np.searchsorted(present, codes)]
        by_code = np.zeros(present[-1] + 1, table.dtype)
        by_code[present] = table
        return by_code[codes]


def read_mask(path: str, exif: Exif, as_colours: bool = False) -> tuple[np.ndarray, int]:
    """Return a mask's values, upright unless `exif` says not to, and the orientation that was applied."""
    try:
        values, orientation = decode_label_map(read_file(path, "mask"), as_colours)
    except ImageError as error:
        raise ValueError(error) from None
    orientation = 1 if exif == "ignore" else orientation
    return turn_upright(values, orientation), orientation


def codes_of(values: np.ndarray, grey_is_colour: bool = False) -> tuple[np.ndarray, bool]:
    """Return one number for each pixel of a mask, and whether those are colours (0xRRGGBB) and not levels."""
    if values.ndim == 2:
        return values, False
    if not grey_is_colour and (values == values[..., :1]).all():
        return values[..., 0], False
    wide = values.astype(np.uint32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2], True


@dataclass(slots=True)
class MaskedImage(Entry):
    """An image and its mask file."""

    mask_path: str
    coding: Coding
    exif: Exif

    def files(self) -> Sequence[str]:
        return self.path, self.mask_path

    def content(self) -> bytes:
        return self.coding.digest

    def sample(self, picture: Picture, labels: Sequence[int], counts: Counter[str]) -> DataSample:
        ignore_index = 255 if max(labels) < 255 else max(max(labels) + 1, 65535)
        with blame(self.mask_path):
            values, orientation = read_mask(self.mask_path, self.exif, as_colours=not self.coding.levels)
            label_map = self.coding.labels_of(values, labels, ignore_index)
        with blame(f"{self.key}, with the mask {self.mask_path}"):
            exif = "apply" if self.exif == "auto" and orientation == picture.orientation else self.exif
            image = annotated_pixels(picture, exif, counts, (label_map.shape[0], label_map.shape[1]))
            if image.shape[:2] != label_map.shape:
                raise ValueError("the mask fits the image only as it is stored. Set `exif: ignore` in the source")
        return DataSample(metainfo={"ignore_index": ignore_index}, image=image, gt_sem_seg=label_map)
