"""Interleaved timing of contenders that do the same work."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import shardforge

RECIPES = Path(__file__).parents[2] / "recipes"

# Each contender runs one epoch and returns how many samples it delivered. The first is ours.
Contenders = dict[str, Callable[[], int]]
WORKS: dict[str, Callable[["Setting"], Contenders]] = {}


@dataclass
class Setting:
    imagenet: Path
    coco: Path
    willow: Path
    scratch: Path
    samples: int
    epochs: int
    workers: int
    device: str


def work(name: str) -> Callable[[Any], Any]:
    return lambda function: WORKS.setdefault(name, function)


def build_train(setting: Setting, recipe: str, root: Path, overrides: dict[str, Any] | None = None) -> str:
    """Build the `train` split of a shipped recipe from `root`, and return its URL."""
    summary = shardforge.build(
        RECIPES / recipe, root=root, output=setting.scratch / "shards", split="train", overrides=overrides or {}
    )["train"]
    print(f"  built {summary.bytes / 1e6:,.0f} MB at {summary.samples / summary.seconds:,.0f} samples/s", flush=True)
    return summary.url


def ours(setting: Setting, url: str, batch_size: int, **options: Any) -> Callable[[], int]:
    loader = shardforge.loader(url, batch_size, num_workers=setting.workers, device=setting.device, **options)
    return lambda: sum(len(batch["key"]) for batch in loader)


def data_loader(setting: Setting, dataset: Any, batch_size: int, collate: Any = None) -> Callable[[], int]:
    """A stock DataLoader at its best: workers kept between epochs, and pinned memory for a GPU."""
    on_gpu = setting.device != "cpu"
    batches: Iterable[Any] = DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=setting.workers,
        collate_fn=collate,
        persistent_workers=True,
        pin_memory=on_gpu,
    )
    return lambda: sum(len(batch[0].to(setting.device, non_blocking=on_gpu)) for batch in batches)


def compare(contenders: Contenders, setting: Setting) -> None:
    """Print each contender's median rate, and the first one's lead over it with the range across epochs."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + setting.epochs):
        for name, run_epoch in contenders.items():
            started = time.perf_counter()
            count = run_epoch()
            if setting.device != "cpu":
                torch.cuda.synchronize()
            rates[name].append(count / (time.perf_counter() - started))
    first = next(iter(rates.values()))[1:]
    for number, (name, (_, *timed)) in enumerate(rates.items()):
        line = f"  {name:42} {statistics.median(timed):9,.1f} /s"
        if number:
            leads = [mine / theirs for mine, theirs in zip(first, timed)]
            line += f"   lead {statistics.median(leads):.2f}x ({min(leads):.2f} to {max(leads):.2f})"
        print(line, flush=True)
