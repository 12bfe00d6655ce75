"""Train a small network through the loader, and print each epoch's loss.

shardforge build recipes/imagenet.yaml
python scripts/train_classifier.py shards/imagenet/train
"""

import argparse

import torch
from torch import nn

import shardforge


def small_network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=8, stride=8),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", help="a built classification split")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    loader = shardforge.loader(arguments.split, batch_size=8, device=arguments.device)
    model = small_network(len(loader.classes)).to(arguments.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(arguments.epochs):
        losses = []
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["target"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")


if __name__ == "__main__":
    main()
