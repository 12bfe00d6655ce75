"""How long a GPU waits for its data."""

import time
from collections.abc import Iterator

import torch
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50

from benchmarks.classification import TRAINING
from benchmarks.harness import Contenders, Epoch, Setting, build_train, data_loader, installed, ours, work
from benchmarks.linked_data import linked_imagenet
from benchmarks.peers import dali


@work("resnet")
def resnet_training(setting: Setting) -> Contenders:
    """Work A feeding ResNet-50 training steps in bfloat16, batch 64. It needs --device cuda"""
    if setting.device == "cpu":
        return {}
    root, model = linked_imagenet(setting), resnet50().to(setting.device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    labels = torch.zeros(64, dtype=torch.int64, device=setting.device)

    def train(name: str, batches: Epoch) -> Epoch:
        def epoch() -> Iterator[torch.Tensor]:
            started = asked = time.perf_counter()
            waiting = 0.0
            for images in batches():
                waiting += time.perf_counter() - asked
                with torch.autocast("cuda", torch.bfloat16):
                    loss = torch.nn.functional.cross_entropy(model(images), labels[: len(images)])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                yield images
                asked = time.perf_counter()
            print(f"    {name}: the loop waited for data {waiting / (time.perf_counter() - started):.1%} of the time")

        return epoch

    ready = torch.randn(64, 3, 224, 224, device=setting.device)
    feeders = {
        "shardforge": ours(setting, build_train(setting, "imagenet.yaml", root), 64),
        **installed("DALI (GPU decoder)", dali.training, setting, root / "train"),
        "torchvision + pinned DataLoader": data_loader(setting, ImageFolder(root / "train", TRAINING), 64),
        "no loader: one batch, already on the GPU": lambda: [ready] * (setting.samples // 64),
    }
    return {name: train(name, batches) for name, batches in feeders.items()}
