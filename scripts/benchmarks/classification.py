"""ImageNet's works."""

from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import Contenders, Setting, build_train, data_loader, ours, work
from benchmarks.linked_data import linked_imagenet

STANDARDISE = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


@work("A")
def imagenet_training(setting: Setting) -> Contenders:
    """ImageNet files as they are: RandomResizedCrop 224, flip, normalise; batch 64, float32"""
    root = linked_imagenet(setting)
    steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *STANDARDISE])
    return {
        "shardforge": ours(setting, build_train(setting, "imagenet.yaml", root), 64),
        "torchvision ImageFolder + DataLoader": data_loader(setting, ImageFolder(root / "train", steps), 64),
    }
