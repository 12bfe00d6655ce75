"""A model's predictions, mapped back to the original images as COCO results."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike

from shardforge.errors import LoaderError
from shardforge.runtime.evaluation.ground_truth import coco_segmentations
from shardforge.structures.boxes import move_boxes
from shardforge.structures.tile_keys import is_tile

Prediction = Mapping[str, torch.Tensor | ArrayLike]


def coco_results(
    batch: Mapping[str, Any],
    predictions: Sequence[Prediction],
    category_ids: Sequence[int | str | None],
    *,
    tiles: bool = False,
) -> list[dict[str, Any]]:
    """Map one batch's predictions back to the original images, as the entries of a COCO results file.

    Images that `pad_last` added are left out.

    Args:
        batch: A whole batch from any detection collate.
        predictions: A dict for each image, in the frame and with the labels of the batch's own targets: `boxes` (pixel
            corners), `labels`, `scores`, and optionally `masks` ([N,H,W] or [N,1,H,W], set above 0.5, padded or not)
            and `keypoints` ([N,K,2] or [N,K,3]).
        category_ids: The loader's `category_ids`.
        tiles: Whether the images are tiles. Each result then has the part of the image that was seen, for
            `merge_tiles`.
    """
    if "origin" not in batch:
        raise LoaderError("This batch has no `origin`. Pass a whole batch from one of the detection collates.")
    if len(predictions) != len(batch["origin"]):
        raise LoaderError(f"The batch has {len(batch['origin'])} images, but there are {len(predictions)} predictions.")
    if not tiles and any(map(is_tile, batch.get("key", ()))):
        raise LoaderError(
            "These are tiles, which overlap, so some objects would be found twice. Pass tiles=True, and give the "
            "results of all batches to shardforge.merge_tiles."
        )
    valid = batch["valid"].tolist() if "valid" in batch else [True] * len(predictions)
    return [
        result
        for origin, prediction, is_valid in zip(batch["origin"], predictions, valid)
        if is_valid
        for result in _image_results(origin, prediction, category_ids, tiles)
    ]


def _image_results(
    origin: Mapping[str, Any], prediction: Prediction, category_ids: Sequence[int | str | None], is_part: bool
) -> list[dict[str, Any]]:
    if origin["from_original"] is None:
        raise LoaderError(
            f"Predictions for image {origin['image_id']!r} cannot be mapped back: Mosaic or another step that joins "
            "samples, a perspective or a step of your own has changed its frame. Evaluate with Resize or Letterbox."
        )
    if lacking := [name for name in ("boxes", "labels", "scores") if name not in prediction]:
        raise LoaderError(f"A prediction has no {lacking[0]!r}. It needs boxes, labels and scores.")
    forwards = np.reshape(origin["from_original"], (2, 3)).astype(np.float64)
    backwards = np.linalg.inv(np.vstack([forwards, [0, 0, 1]]))[:2]
    height, width = origin["orig_size"]

    labels = _array(prediction["labels"]).astype(np.int64) - origin["first_label"]
    if len(unknown := labels[(labels < 0) | (labels >= len(category_ids))]):
        first = origin["first_label"]
        raise LoaderError(
            f"The predicted label {unknown[0] + first} is not one of this loader's, which run from {first} to "
            f"{len(category_ids) - 1 + first}. Map the model's labels to those first."
        )

    def in_original(corners: np.ndarray) -> list[list[float]]:
        moved = move_boxes(corners.astype(np.float64).reshape(-1, 4), tuple(backwards.ravel())).clip(
            0, [width, height] * 2
        )
        moved[:, 2:] -= moved[:, :2]
        return moved.tolist()

    columns = {
        "category_id": [category_ids[label] for label in labels],
        "bbox": in_original(_array(prediction["boxes"])),
        "score": _array(prediction["scores"]).tolist(),
    }
    if is_part:
        columns["tile"] = in_original(np.array([0, 0, *origin["size"][::-1]])) * len(labels)
    if "masks" in prediction and len(labels):
        columns["segmentation"] = _segmentations(_array(prediction["masks"]), forwards, origin)
    if "keypoints" in prediction and len(labels):
        columns["keypoints"] = _keypoints(_array(prediction["keypoints"]), backwards)
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise LoaderError(f"The fields of a prediction must have one length, but they have {sorted(lengths)}.")
    results = ({"image_id": origin["image_id"], **dict(zip(columns, row))} for row in zip(*columns.values()))
    return [result for result in results if result["category_id"] is not None]


def _array(values: torch.Tensor | ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _segmentations(masks: np.ndarray, forwards: np.ndarray, origin: Mapping[str, Any]) -> list[dict[str, Any]]:
    height, width = origin["size"]
    if masks.ndim not in (3, 4) or masks.shape[-2] < height or masks.shape[-1] < width:
        raise LoaderError(f"Predicted masks are {list(masks.shape)}. Resize them to the image's {[height, width]}.")
    # OpenCV counts from the first pixel's centre, and we from its corner.
    matrix = np.column_stack([forwards[:, :2], forwards @ (0.5, 0.5, 1) - 0.5])

    def warped(mask: np.ndarray, interpolation: int, border: int) -> np.ndarray:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        size = tuple(origin["orig_size"][::-1])
        return cv2.warpAffine(mask.astype(np.float32), matrix, size, flags=flags, borderMode=border) > 0.5

    seen = warped(np.ones((height, width)), cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
    unpadded = masks.reshape(-1, *masks.shape[-2:])[:, :height, :width]
    originals = (warped(mask, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE) & seen for mask in unpadded)
    return [coco_segmentations(mask[None])[0] for mask in originals]


def _keypoints(keypoints: np.ndarray, backwards: np.ndarray) -> list[list[float]]:
    if np.linalg.det(backwards[:, :2]) < 0:
        raise LoaderError("Keypoints predicted on a mirrored image have left and right swapped. Evaluate with no flip.")
    moved = np.ones((*keypoints.shape[:2], 3))
    moved[..., : keypoints.shape[2]] = keypoints
    moved[..., :2] = moved[..., :2] @ backwards[:, :2].T + backwards[:, 2]
    return moved.reshape(len(moved), -1).tolist()
