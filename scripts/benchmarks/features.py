"""Each feature on its own, to find the slow ones. Ratios here are to the first row, not to a peer."""

import time
from dataclasses import replace

from PIL import Image

import shardforge
from benchmarks.classification import tiny_dataset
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
        "imagenet": ours(setting, url, 64),
        **{name: ours(setting, url, 64, **options) for name, options in variants.items()},
        "Dataset[i], one thread": lambda: sum(1 for _ in dataset),
        "from PNG sources": ours(setting, _from_png(setting), 64),
    }


@work("tiny-steps")
def each_step_on_tiny_images(setting: Setting) -> Contenders:
    """Work tiny with any one thing added. Rates are samples for each second of processor time, in all threads"""
    setting.clock = time.process_time
    root, url = tiny_dataset(setting := replace(setting, samples=10 * setting.samples))
    weighed = {"splits.train.offline": [lambda sample: {**sample, "weight": 0.5}]}
    with_field = build_train(replace(setting, scratch=setting.scratch / "field"), "imagenet.yaml", root, weighed)
    plain, last = [T.RandomCrop(32, 4), T.RandomHorizontalFlip()], T.Normalize()
    jitter = T.ColorJitter(0.4, 0.4, 0.4, 0.1)
    steps = {
        "RandomResizedCrop": T.RandomResizedCrop(32),
        "RandomRotation, bilinear": T.RandomRotation(30, "bilinear"),
        "RandomAffine, bicubic": T.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 10, "bicubic"),
        "RandomPerspective, bicubic": T.RandomPerspective(p=1, interpolation="bicubic"),
        "reflected padding": T.RandomCrop(32, 4, padding_mode="reflect"),
        "RandomApply": T.RandomApply([jitter]),
        "RandomChoice": T.RandomChoice([T.RandomRotation(30), jitter]),
        "RandomSelect": T.RandomSelect(T.RandomRotation(30), jitter),
    } | {
        type(step).__name__: step
        for step in (
            *(T.Resize(28), T.LimitSize(28), T.RandomShortestSize(28), T.CenterCrop(28), T.RandomSizeCrop(28, 28)),
            *(T.ScaleJitter(28, (1, 1)), T.Pad(2), T.RandomZoomOut(side_range=(1.2, 1.2), p=1), T.RandomVerticalFlip()),
            *(T.RandomRotation(30), T.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 10), jitter, T.RandomGrayscale()),
            *(T.RandomPhotometricDistort(), T.GaussianBlur(5), T.TrivialAugmentWide(), T.RandAugment()),
            *(T.AutoAugment(), T.TimmRandAugment(), T.RandomPerspective(p=1), T.Letterbox(28), T.BatchResize([28, 32])),
            *(
                T.RandomHSV(),
                T.MMSegDistortion(),
                T.RandomAdjustSharpness(2),
                T.RandomAutocontrast(),
                T.RandomEqualize(),
            ),
            *(T.RandomInvert(), T.RandomPosterize(4), T.RandomSolarize(128)),
            *(T.Filter(["image", "gt_label"]), T.ToTensor()),
        )
    }
    variants = {name: {"transforms": [*plain, step, last]} for name, step in steps.items()}
    variants |= {
        type(step).__name__: {"batch_transforms": [step]} for step in (T.MixUp(), T.CutMix(), T.RandomErasing())
    }
    return {
        "work tiny": ours(setting, url, 256),
        **{name: ours(setting, url, 256, **options) for name, options in variants.items()},
        "a mix": ours(setting, shardforge.mix([url, url], [3, 1]), 256, epoch_size=setting.samples),
        "a numeric field": ours(setting, with_field, 256, transforms=[*plain, last]),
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
        "coco": ours(setting, boxes, 4),
        "coco, masks": ours(setting, masks, 4),
        "coco, keypoints": ours(setting, built("keypoints", "person_keypoints"), 4),
        "coco, grouped by aspect ratio": ours(setting, boxes, 4, group_by_aspect_ratio=True),
    }
    for name, steps in pipelines.items():
        for label, url in ((name, boxes), (f"{name}, masks", masks)):
            contenders[label] = ours(setting, url, 4, transforms=[*steps, T.SanitizeBoundingBoxes(), T.Normalize()])
    return contenders
