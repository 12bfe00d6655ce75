"""Datasets of a chosen size, made of links to the files of a smaller or larger one."""

import json
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

from benchmarks.harness import Setting


def source_photos(setting: Setting) -> list[Path]:
    """Return files from all classes, about as many as an epoch needs or all that there are."""
    files = sorted(path for path in setting.imagenet.resolve().glob("train/*/*") if path.is_file())
    return files[:: max(len(files) // setting.samples, 1)]


def linked_imagenet(setting: Setting) -> Path:
    return link_class_folders(setting, source_photos(setting))


def link_class_folders(setting: Setting, files: list[Path]) -> Path:
    """Return a root with `train/<class>/`, where a file's class is the name of its folder."""
    root = setting.scratch / "imagenet"
    for number, path in enumerate(islice(cycle(files), setting.samples)):
        link = root / "train" / path.parent.name / f"{number}{path.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    (root / "val").symlink_to(root / "train")
    _report(setting, len(files))
    return root


def linked_coco(setting: Setting, kind: str = "instances") -> Path:
    """Return a root with `train2017/` and this kind of annotations, for the images that have any."""
    content = json.loads((setting.coco / f"annotations/{kind}_train2017.json").read_bytes())
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    annotated = [image for image in content["images"] if by_image[image["id"]]]
    root = setting.scratch / "coco"
    for folder in ("train2017", "annotations"):
        (root / folder).mkdir(parents=True)
    images, annotations = [], []
    for number, image in enumerate(islice(cycle(annotated), setting.samples)):
        (root / "train2017" / f"{number}.jpg").symlink_to(setting.coco.resolve() / "train2017" / image["file_name"])
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
        for annotation in by_image[image["id"]]:
            annotations.append(annotation | {"id": len(annotations) + 1, "image_id": number})
    linked = content | {"images": images, "annotations": annotations}
    (root / "annotations/instances_train2017.json").write_text(json.dumps(linked))
    _report(setting, len(annotated))
    return root


def _report(setting: Setting, available: int) -> None:
    distinct = min(available, setting.samples)
    print(f"  {setting.samples:,} samples ({distinct:,} distinct), {setting.workers} workers, on {setting.device}")
