"""Time the parse of a COCO annotation file beside pycocotools, and compare their peak memory.

python scripts/benchmark_coco_parse.py [--images 118000] [--boxes-only] [--masks]

The file is generated with the proportions of train2017. Each parse runs in a process of its own. Ours includes what
pycocotools does not do: finding every image in its folder, and making the entries that a build compiles.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

INSTANCES_PER_IMAGE = 860 / 118


def write_dataset(folder: Path, images: int, with_polygons: bool) -> None:
    """Write `coco.json`, and an empty file for each image."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    ids = rng.permutation(5 * images)[:images].tolist()
    outlines = [json.dumps([rng.uniform(0, 480, 2 * points).round(2).tolist()]) for points in rng.integers(6, 46, 1000)]

    def image(number: int) -> str:
        (folder / "images" / (name := f"{number:012d}.jpg")).touch()
        urls = {"coco_url": f"http://images.example.org/train2017/{name}", "flickr_url": f"http://{'x' * 50}.jpg"}
        facts = {"license": 3, "height": 480, "width": 640, "date_captured": "2013-11-14 11:18:45"}
        return json.dumps({"file_name": name, **urls, **facts, "id": number})

    def annotation(number: int, values: list[float]) -> str:
        outline = f'"segmentation": {outlines[number % len(outlines)]}, ' if with_polygons else ""
        fields = {"area": values[0] * 9000 + 1, "iscrowd": 0, "image_id": ids[int(values[1] * images)]}
        fields |= {"bbox": [round(1 + 200 * each, 2) for each in values[2:]], "category_id": number % 80, "id": number}
        return "{" + outline + json.dumps(fields)[1:]

    with open(folder / "coco.json", "w") as file:
        file.write(f'{{"images": [{", ".join(map(image, ids))}], "annotations": [')
        for number, values in enumerate(rng.random((round(images * INSTANCES_PER_IMAGE), 6))):
            file.write(", " * (number > 0) + annotation(number, values.tolist()))
        file.write(f'], "categories": {json.dumps([{"id": each, "name": str(each)} for each in range(80)])}}}')


def peak_bytes() -> int:
    """Unlike `ru_maxrss`, this does not inherit the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def parse(parser: str, folder: Path, masks: bool) -> tuple[float, int]:
    """Return the seconds, and how far the memory rose above what the imports took."""
    if parser == "shardforge":
        from shardforge.sources.coco import Coco
    else:
        from pycocotools.coco import COCO

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if parser == "shardforge":
            parsed = list(Coco("images", "coco.json", masks=masks).scan(folder).entries)
        else:
            parsed = COCO(folder / "coco.json")
    result = time.perf_counter() - started, peak_bytes() - before
    del parsed  # Freeing it is not part of the time.
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--runs", type=int, default=3)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--boxes-only", action="store_true", help="write no segmentations")
    form.add_argument("--masks", action="store_true", help="parse with `masks: true`")
    arguments = parser.parse_args()
    small, large = arguments.images // 10, arguments.images
    runs = {("shardforge", small): [], ("shardforge", large): [], ("pycocotools", large): []}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for images in (small, large):
            write_dataset(Path(scratch, str(images)), images, not arguments.boxes_only)
        print(f"{large:,} images in {Path(scratch, str(large), 'coco.json').stat().st_size / 1e6:,.0f} MB of JSON")
        for _ in range(arguments.runs):
            for (name, images), results in runs.items():
                results.append(pool.submit(parse, name, Path(scratch, str(images)), arguments.masks).result())
    medians = [[statistics.median(column) for column in zip(*results)] for results in runs.values()]
    for (name, images), (seconds, memory) in zip(runs, medians):
        print(f"  {name:12} {images:9,} images {seconds:7.2f} s {memory / 1e6:7,.0f} MB")
    tenth, ours, theirs = medians
    print(f"  {ours[0] / theirs[0]:.2f} of pycocotools' time, {ours[1] / theirs[1]:.2f} of its peak memory")
    print(f"  ten times the images take {ours[0] / tenth[0]:.1f} times as long")


if __name__ == "__main__":
    main()
