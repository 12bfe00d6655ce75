"""Train a small keypoint matcher on Willow, and print its accuracy on each class of the test split. Chance is 10%.

shardforge build recipes/willow.yaml
python scripts/train_matcher.py shards/willow
"""

import argparse
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

import shardforge
from shardforge.structures import GraphBatch

WIDTH = 64


class Matcher(nn.Module):
    """Describes each keypoint by the pixels round it, its place among the others, and its neighbours in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.pixels = nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU())
        self.node = nn.Sequential(nn.Linear(16 + 2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.message = nn.Sequential(nn.Linear(WIDTH + 2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def describe(self, images: torch.Tensor, graphs: GraphBatch) -> torch.Tensor:
        """Return [B,10,WIDTH]. Every Willow object has ten keypoints, so nothing is padded."""
        pos = graphs.pos.view(graphs.num_graphs, -1, 2)
        looks = nn.functional.grid_sample(self.pixels(images), pos[:, None] * 2 - 1, align_corners=False)[:, :, 0].mT
        places = (pos - pos.mean(1, keepdim=True)) / pos.std(1, keepdim=True)
        nodes = self.node(torch.cat([looks, places], dim=2)).flatten(0, 1)
        sources, targets = graphs.edge_index
        messages = self.message(torch.cat([nodes[sources], (graphs.edge_attr - 0.5) * 8], dim=1))
        return nodes.index_add(0, targets, messages, alpha=0.2).view(graphs.num_graphs, -1, WIDTH)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return a score for each keypoint of the first image with each of the second."""
        first, second = map(self.describe, batch["images"], batch["edges"])
        return -torch.cdist(first, second)


@torch.no_grad()
def accuracy(model: Matcher, loader: shardforge.Loader) -> float:
    hits = []
    for batch in loader:
        for scores, truth in zip(model(batch).cpu().numpy(), batch["gt_perm_mat"][0].cpu().numpy()):
            hits.extend(truth[linear_sum_assignment(scores, maximize=True)])
    return sum(hits) / len(hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="the output of recipes/willow.yaml, which holds train and test")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=400, help="in an epoch, and in the test of each class")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    train, test = (
        shardforge.loader(f"{arguments.shards}/{split}", 8, pairs={"length": arguments.pairs}, device=arguments.device)
        for split in ("train", "test")
    )
    model = Matcher().to(arguments.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(arguments.epochs):
        losses = []
        for batch in train:
            loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch["gt_perm_mat"][0].flatten(0, 1))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
    for name in test.classes:
        test.set_cls(name)
        print(f"{name}: {accuracy(model, test):.1%} of test keypoints matched")


if __name__ == "__main__":
    main()
