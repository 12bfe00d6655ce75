"""Each feature on its own, to find the slow ones. Ratios here are to the first row, not to a peer."""

from dataclasses import replace

from PIL import Image

import shardforge
from benchmarks.harness import Contenders, Setting, build_train, ours, work
from benchmarks.linked_data import link_class_folders, linked_coco, linked_imagenet, source_photos
from shardforge import transforms as T

CROP = T.RandomResizedCrop(224)


@work("transforms")
def each_transform(setting: Setting) -> Contenders:
    """Each transform after RandomResizedCrop 224, on a quarter as many samples; batch 64"""
    setting = replace(setting, samples=setting.samples // 4)
    url = build_train(setting, "imagenet.yaml", linked_imagenet(setting))
    steps = [
        T.CenterCrop(192),
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
        T.GaussianBlur(23),
        T.Pad(8, padding_mode="reflect"),
        T.RandAugment(),
        T.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 10, "bilinear"),
        T.RandomCrop(224, padding=16),
        T.RandomGrayscale(1),
        T.RandomPhotometricDistort(),
        T.RandomRotation(30),
        T.RandomVerticalFlip(),
        T.TrivialAugmentWide(),
    ]
    variants = {type(step).__name__: {"transforms": [CROP, step, T.Normalize()]} for step in steps}
    variants |= {
        type(step).__name__: {"batch_transforms": [step]} for step in (T.MixUp(), T.CutMix(), T.RandomErasing())
    }
    variants |= {
        "a callable that does nothing": {"transforms": [CROP, lambda sample: sample, T.Normalize()]},
        "bfloat16, channels last": {"dtype": "bfloat16", "memory_format": "channels_last"},
    }
    dataset = shardforge.Dataset(url, [CROP, T.Normalize()])
    return {
        "work A": ours(setting, url, 64),
        **{name: ours(setting, url, 64, **options) for name, options in variants.items()},
        "Dataset[i], one thread": lambda: sum(1 for _ in dataset),
        "from PNG sources": ours(setting, _from_png(setting), 64),
    }


def _from_png(setting: Setting) -> str:
    setting = replace(setting, scratch=setting.scratch / "png")
    (folder := setting.scratch / "class").mkdir(parents=True)
    for number, path in enumerate(source_photos(setting)[:100]):
        Image.open(path).convert("RGB").save(folder / f"{number}.png")
    return build_train(setting, "imagenet.yaml", link_class_folders(setting, sorted(folder.iterdir())))


@work("annotations")
def each_annotation(setting: Setting) -> Contenders:
    """Detection pipelines on COCO, on a tenth as many samples; batch 4"""
    setting = replace(setting, samples=setting.samples // 10)

    def built(name: str, kind: str, **source: bool) -> str:
        own = replace(setting, scratch=setting.scratch / name)
        overrides = {f"splits.train.source.{option}": value for option, value in source.items()}
        return build_train(own, "coco.yaml", linked_coco(own, kind), overrides)

    boxes, masks = built("boxes", "instances"), built("masks", "instances", masks=True)
    pipelines = {
        "Mosaic 640, to 640×640": [T.Mosaic(), T.Resize(640)],
        "SSD: zoom out, IoU crop, 512×512": [T.RandomZoomOut(), T.RandomIoUCrop(), T.Resize((512, 512))],
        "large-scale jitter, 1024×1024": [T.ScaleJitter(1024), T.RandomCrop(1024, pad_if_needed=True)],
        "affine, then 800": [T.RandomAffine(10, interpolation="bilinear"), T.Resize(800, max_size=1333)],
    }
    contenders = {
        "work C": ours(setting, boxes, 4),
        "work C, masks": ours(setting, masks, 4),
        "work C, keypoints": ours(setting, built("keypoints", "person_keypoints"), 4),
        "work C, grouped by aspect ratio": ours(setting, boxes, 4, group_by_aspect_ratio=True),
    }
    for name, steps in pipelines.items():
        for label, url in ((name, boxes), (f"{name}, masks", masks)):
            contenders[label] = ours(setting, url, 4, transforms=[*steps, T.SanitizeBoundingBoxes(), T.Normalize()])
    return contenders
