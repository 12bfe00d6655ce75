"""Take training steps with torchvision's Mask R-CNN on the instances of one class, and print the losses.

shardforge build recipes/coco-mask-rcnn.yaml
python scripts/train_mask_rcnn.py shards/coco-mask-rcnn/train

The box and mask losses would be exactly zero if that class were labelled 0, which the model takes for background.
"""

import argparse
from itertools import islice

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

import shardforge
from shardforge.transforms import RandomHorizontalFlip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", help="a split built with masks")
    parser.add_argument("--only", default="person", help="the class to keep")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--min-size", type=int, default=320, help="the short side to which the model resizes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    classes = shardforge.Dataset(arguments.split).classes

    def keep_one_class(sample: shardforge.DataSample) -> shardforge.DataSample:
        sample.gt_instances = sample.gt_instances[sample.gt_instances.labels == classes.index(arguments.only)]
        return sample

    steps = [keep_one_class, RandomHorizontalFlip()]
    loader = shardforge.loader(arguments.split, 2, transforms=steps, collate="Torchvision", device=arguments.device)
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=len(classes) + 1, min_size=arguments.min_size)
    optimiser = torch.optim.SGD(model.to(arguments.device).parameters(), lr=0.002, momentum=0.9)
    with_objects = (batch for batch in loader if any(len(target["labels"]) for target in batch["target"]))
    for step, batch in enumerate(islice(with_objects, arguments.steps)):
        losses = model(batch["image"], batch["target"])
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
        print(f"step {step}:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()), flush=True)


if __name__ == "__main__":
    main()
