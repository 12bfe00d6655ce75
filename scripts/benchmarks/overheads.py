"""What work A costs besides its rate: the GIL, start-up, memory, and the bound that decoding sets."""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

import shardforge
from benchmarks.harness import Contenders, Setting, build_train, ours, work
from benchmarks.linked_data import linked_imagenet
from shardforge.imaging import resample
from shardforge.imaging.jpeg.decoder import decode_regions
from shardforge.imaging.stored import StoredImage
from shardforge.shards.gathering import gather

FIRST_BATCH = """
import sys, time, torch, shardforge
started = time.perf_counter()
next(iter(shardforge.loader(sys.argv[1], 64)))
print(time.perf_counter() - started)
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
    """Work A's start-up, memory and time under the GIL; and its rate beside one thread, and beside decoding alone"""
    root = linked_imagenet(setting)
    url = build_train(setting, "imagenet.yaml", root)
    caches = [os.environ | {"NUMBA_CACHE_DIR": str(setting.scratch / f"kernels{each}")} for each in range(3)]
    first, later = (
        statistics.median(float(subprocess.check_output(python(FIRST_BATCH, url), env=each)) for each in caches)
        for _ in range(2)
    )
    print(f"  first batch: {first:.2f} s the first time ever, then {later:.2f} s")
    helps = [seconds([sys.executable, "-m", "shardforge", "--help"]) for _ in range(5)]
    print(f"  shardforge --help: {statistics.median(helps):.2f} s")
    peaks = [peak_megabytes(python(*each)) for each in ((OUR_EPOCH, url), (THEIR_EPOCH, root / "train"))]
    print(
        f"  peak memory (PSS, all processes): {peaks[0]:,.0f} MB, and {peaks[1]:,.0f} MB for torchvision's DataLoader"
    )
    print(f"  outside kernels and libjpeg, so at most under the GIL: {python_microseconds(url):.1f} µs a sample")
    return {
        "shardforge": ours(setting, url, 64),
        "with one thread": ours(replace(setting, workers=1), url, 64),
        "decoding the same regions, and no more": decoding_alone(url, setting.workers),
    }


def python(script: str, argument: str | Path) -> list[str]:
    return [sys.executable, "-c", script, str(argument)]


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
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


def python_microseconds(url: str) -> float:
    """Run an epoch in one thread, less the time inside each call that releases the GIL."""
    released = [0.0]

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            released[0] += time.perf_counter() - started
            return result

        return call

    loader, rounds = shardforge.loader(url, 64, num_workers=0), []
    with (
        mock.patch.object(decode_regions, "call", timed(decode_regions.call)),
        mock.patch.object(resample._resample, "call", timed(resample._resample.call)),
        mock.patch("simplejpeg.decode_jpeg", timed(sys.modules["simplejpeg"].decode_jpeg)),
        mock.patch.object(gather, "call", timed(gather.call)),
    ):
        for _ in range(3):
            started, released[0] = time.perf_counter(), 0.0
            count = sum(len(batch["key"]) for batch in loader)
            rounds.append((time.perf_counter() - started - released[0]) / count * 1e6)
    return statistics.median(rounds)


def decoding_alone(url: str, workers: int):
    """Record the regions that an epoch decodes, and replay just that from memory."""
    calls, region = [], StoredImage.region
    with mock.patch.object(StoredImage, "region", lambda *arguments: calls.append(arguments) or region(*arguments)):
        for _ in shardforge.loader(url, 64, collate=list):  # Such samples get the same draws, and go through `region`.
            pass

    def replay(start: int) -> int:
        return sum(region(*arguments) is not None for arguments in calls[start::workers])

    def epoch() -> int:
        with ThreadPoolExecutor(workers) as pool:
            return sum(pool.map(replay, range(workers)))

    return epoch
