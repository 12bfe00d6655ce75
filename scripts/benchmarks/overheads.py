"""What the work imagenet costs besides its rate: start-up, memory and the GIL."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

import shardforge
from benchmarks.harness import Contenders, Setting, build_train, ours, work
from benchmarks.linked_data import linked_coco, linked_imagenet
from shardforge import transforms as T
from shardforge.machine_code.kernel import KERNELS

FIRST_BATCH = """
import sys, time, torch, shardforge
started = time.perf_counter()
shardforge.loader
imported = time.perf_counter()
next(iter(shardforge.loader(sys.argv[1], 64)))
print(imported - started, time.perf_counter() - imported)
"""
LARGE_BATCHES = """
import sys, time, psutil, resource, shardforge
next(iter(shardforge.loader(sys.argv[1], 2)))
before = psutil.Process().memory_info().rss
loader = shardforge.loader([sys.argv[1]] * 2, 512, num_workers=16)
for batch in loader: time.sleep(0.3)
del batch
peak, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, 512 * 3 * 224 * 224 * 4
idle = psutil.Process().memory_info().rss
print(f"  batch 512, 16 threads: {(peak - before) / size:.1f} batches at the peak, {(idle - before) / 1e6:.0f} MB idle")
"""
OUR_EPOCH = "import sys, shardforge\nfor batch in shardforge.loader(sys.argv[1], 64, num_workers=2): pass"
THEIR_EPOCH = """
import sys, torch
from torchvision import datasets, transforms as T
steps = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)])
for batch in torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], steps), 64, True, num_workers=2): pass
"""


@work("overheads")
def overheads(setting: Setting) -> Contenders:
    """The work imagenet's start-up and memory, and its rate beside one thread"""
    root = linked_imagenet(setting)
    url = build_train(setting, "imagenet.yaml", root)
    caches = [os.environ | {"NUMBA_CACHE_DIR": str(setting.scratch / f"kernels{each}")} for each in range(3)]
    imports, first = first_batch(url, caches)
    warming = seconds([sys.executable, "-m", "shardforge", "warm"], caches[0])
    print(f"  first batch ever: {first:.2f} s after {imports:.2f} s of imports. shardforge warm: {warming:.0f} s")
    imports, later = first_batch(url, caches[:1] * 3)
    print(f"  first batch after warm: {later:.2f} s after {imports:.2f} s of imports", flush=True)
    subprocess.run(python(LARGE_BATCHES, url), check=True)
    helps = [seconds([sys.executable, "-m", "shardforge", "--help"]) for _ in range(5)]
    print(f"  shardforge --help: {statistics.median(helps):.2f} s")
    peaks = [peak_megabytes(python(*each)) for each in ((OUR_EPOCH, url), (THEIR_EPOCH, root / "train"))]
    print(
        f"  peak memory (PSS, all processes): {peaks[0]:,.0f} MB, and {peaks[1]:,.0f} MB for torchvision's DataLoader"
    )
    return {"shardforge": ours(setting, url, 64), "with one thread": ours(replace(setting, workers=1), url, 64)}


@work("gil")
def under_the_gil(setting: Setting) -> Contenders:
    """Microseconds for a photo outside kernels and libjpeg, and so at most under the GIL"""
    url = build_train(setting, "imagenet.yaml", linked_imagenet(setting))
    jitter = T.ColorJitter(0.4, 0.4, 0.4, 0.1)
    pipelines = {
        "imagenet": [],
        "RandAugment": [T.RandAugment()],
        "AutoAugment": [T.AutoAugment()],
        "timm's RandAugment": [T.TimmRandAugment()],
        "TrivialAugment and rotation": [T.TrivialAugmentWide(), T.RandomRotation((0, 270)), T.RandomVerticalFlip()],
        "jitter, grey and blur": [
            T.RandomApply([jitter], 0.8),
            T.RandomGrayscale(),
            T.RandomApply([T.GaussianBlur(23)]),
        ],
    }
    for name, steps in pipelines.items():
        steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *steps, T.Normalize()]
        print_microseconds(name, url, (64, 256), transforms=steps)
    own = replace(setting, scratch=setting.scratch / "detection", samples=setting.samples // 4)
    print_microseconds("coco", build_train(own, "coco.yaml", linked_coco(own)), (4, 16))
    return {}


def print_microseconds(name: str, url: str, batch_sizes: tuple[int, ...], **options) -> None:
    figures = (f"{python_microseconds(url, size, **options):6.1f} µs at batch {size}" for size in batch_sizes)
    print(f"  {name:42}", ", ".join(figures), flush=True)


def python(script: str, argument: str | Path) -> list[str]:
    return [sys.executable, "-c", script, str(argument)]


def first_batch(url: str, environments: list[dict[str, str]]) -> list[float]:
    """Return the median seconds for shardforge's imports, and from there to a batch."""
    runs = [map(float, subprocess.check_output(python(FIRST_BATCH, url), env=each).split()) for each in environments]
    return list(map(statistics.median, zip(*runs)))


def seconds(command: list[str], environment: dict[str, str] | None = None) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - started


def peak_megabytes(command: list[str]) -> float:
    """Proportional set size counts a page that several processes share once in all."""
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        except psutil.Error:
            continue
        time.sleep(0.02)
    return peak / 1e6


def python_microseconds(url: str, batch_size: int, **options) -> float:
    """Run an epoch in one thread, less the time inside each call that releases the GIL."""
    released = [0.0]

    def timed(function):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            released[0] += time.perf_counter() - started
            return result

        return call

    loader, rounds = shardforge.loader(url, batch_size, num_workers=0, **options), []
    for _ in loader:
        pass
    with ExitStack() as patches:
        patches.enter_context(mock.patch("simplejpeg.decode_jpeg", timed(sys.modules["simplejpeg"].decode_jpeg)))
        for kernel in KERNELS.values():
            patches.enter_context(mock.patch.object(kernel, "call", timed(kernel.call)))
        for _ in range(3):
            started, released[0] = time.perf_counter(), 0.0
            count = sum(len(batch["key"]) for batch in loader)
            rounds.append((time.perf_counter() - started - released[0]) / count * 1e6)
    return statistics.median(rounds)
