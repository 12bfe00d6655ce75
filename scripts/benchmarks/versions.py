"""This checkout beside another version of shardforge, which --baseline names. Each runs in a process of its own."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE

from benchmarks.harness import RECIPES, Contenders, Epoch, Setting, build_train, work
from benchmarks.linked_data import linked_coco, linked_imagenet

SERVER = """
import sys, torch, shardforge
from shardforge.collate import Classification
url, way, batch_size, workers = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dataset = shardforge.Dataset(url, shardforge.Dataset(url).recipe_transforms)
if way == "loader":
    batches = shardforge.loader(url, batch_size, num_workers=workers)
elif way == "DataLoader":
    options = {"num_workers": workers, "collate_fn": Classification(), "persistent_workers": True}
    batches = torch.utils.data.DataLoader(dataset, batch_size, True, **options)
for _ in sys.stdin:
    count = sum(1 for _ in dataset) if way == "Dataset" else sum(len(batch["key"]) for batch in batches)
    print(count, flush=True)
"""


def _both(setting: Setting, recipe: str, root: Path, way: str, batch_size: int) -> Contenders:
    """Each version builds its own shards. This checkout also reads the baseline's, whose format may be older."""
    if setting.baseline is None:
        print("  left out: there is no --baseline")
        return {}

    def run(checkout: Path, *arguments: object) -> subprocess.Popen[str]:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(checkout)}
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment, cwd=setting.scratch)

    def served(checkout: Path, url: str | Path) -> Epoch:
        server = run(checkout, "-c", SERVER, url, way, batch_size, setting.workers)
        return lambda: print(file=server.stdin, flush=True) or int(server.stdout.readline())

    baseline, output = setting.baseline.resolve(), setting.scratch / "baseline"
    options = "--root", root, "--output", output, "--split", "train"
    run(baseline, "-m", "shardforge", "build", baseline / "recipes" / recipe, *options).communicate()
    return {
        "this checkout": served(RECIPES.parent, build_train(setting, recipe, root)),
        "the baseline": served(baseline, output / "train"),
        "this checkout, on the baseline's shards": served(RECIPES.parent, output / "train"),
    }


@work("versus-imagenet")
def imagenet_training(setting: Setting) -> Contenders:
    """The work imagenet beside --baseline"""
    return _both(setting, "imagenet.yaml", linked_imagenet(setting), "loader", 64)


@work("versus-coco")
def coco_training(setting: Setting) -> Contenders:
    """The work coco beside --baseline, on a quarter as many samples"""
    setting = replace(setting, samples=setting.samples // 4)
    return _both(setting, "coco.yaml", linked_coco(setting), "loader", 4)


@work("versus-matching")
def willow_pairs(setting: Setting) -> Contenders:
    """The work matching beside --baseline, on the recipe's 1,000 pairs"""
    return _both(setting, "willow.yaml", setting.willow, "loader", 8)


@work("versus-item")
def dataset_by_index(setting: Setting) -> Contenders:
    """The work imagenet through Dataset[i], in one thread, beside --baseline"""
    return _both(setting, "imagenet.yaml", linked_imagenet(setting), "Dataset", 1)


@work("versus-stock")
def dataset_in_a_data_loader(setting: Setting) -> Contenders:
    """The work imagenet through a Dataset in a stock DataLoader, beside --baseline"""
    return _both(setting, "imagenet.yaml", linked_imagenet(setting), "DataLoader", 64)
