"""Graph matching's work."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.io import loadmat
from scipy.spatial import Delaunay
from torch.utils.data import Dataset, default_collate
from torchvision import transforms

from benchmarks.classification import STANDARDISE
from benchmarks.harness import Contenders, Setting, build_train, data_loader, ours, work

SIDE = 256


class PlainPairs(Dataset):
    """Opens, resizes and triangulates both objects for every draw."""

    def __init__(self, root: Path, length: int) -> None:
        self.length, self.standardise = length, transforms.Compose(STANDARDISE)
        folders = sorted({path.parent for path in root.glob("WILLOW-ObjectClass/*/*.mat")})
        self.classes = [
            [path for path in sorted(folder.glob("*.mat")) if loadmat(path)["pts_coord"].shape[1] == 10][:20]
            for folder in folders
        ]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        images, points, graphs, names = zip(*map(self.record, random.sample(random.choice(self.classes), 2)))
        matrix = torch.from_numpy(names[0][:, None] == names[1]).float()
        return torch.stack(images), points, [len(each) for each in points], matrix, graphs

    def record(self, path: Path) -> tuple[Any, ...]:
        from torch_geometric.data import Data  # Here, so that the other works run without it.

        with Image.open(path.with_suffix(".png")) as image:
            names = np.random.permutation(10)
            points = loadmat(path)["pts_coord"].T[names] * SIDE / image.size
            pixels = self.standardise(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        joined, triangles = np.zeros((10, 10), bool), Delaunay(points).simplices
        joined[triangles, np.roll(triangles, 1, axis=1)] = True
        edge_index = torch.from_numpy(np.array((joined | joined.T).nonzero()))
        pos = torch.from_numpy(points / SIDE).float()
        edge_attr = 0.5 + 0.5 * (pos[edge_index[0]] - pos[edge_index[1]])
        return pixels, pos * SIDE, Data(x=pos, edge_index=edge_index, edge_attr=edge_attr, pos=pos), names


def collate(items: list[tuple[Any, ...]]) -> list[Any]:
    from torch_geometric.data import Batch

    graphs = [Batch.from_data_list(column) for column in zip(*(item[-1] for item in items))]
    return [*default_collate([item[:-1] for item in items]), graphs]


@work("matching")
def willow_pairs(setting: Setting) -> Contenders:
    """Willow pairs at 256×256, normalised, with Delaunay graphs and permutation matrices; batch 8; pairs per second"""
    plain = PlainPairs(setting.willow, setting.samples)
    objects = sum(map(len, plain.classes))
    print(f"  {setting.samples:,} pairs of {objects} objects, {setting.workers} workers, on {setting.device}")
    url = build_train(setting, "willow.yaml", setting.willow)
    return {
        "shardforge": ours(setting, url, 8, pairs={"length": setting.samples}),
        "Pillow, SciPy and PyG in a DataLoader": data_loader(setting, plain, 8, collate),
    }
