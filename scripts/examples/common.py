"""What the training examples share: their command line, and a network small enough for a laptop."""

import argparse
from pathlib import Path

import torch
from torch import nn


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path, help="a built classification dataset, with train and val splits")
    parser.add_argument("output", type=Path, help="the folder for checkpoints")
    parser.add_argument("--batch-size", type=int, default=4, help="for each process")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=4, metavar="STEPS")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    return parser.parse_args()


def tiny_network(classes: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, classes)
    )
