"""Draw the bundled samples for graph matching, in the layouts of Willow, PascalVOC's keypoints and SPair-71k.

python scripts/make_matching_samples.py
"""

import io
import json
import math
import random
import shutil
import zipfile
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.io import savemat

FOLDER = Path(__file__).parents[1] / "recipes" / "sample-data"

Point = tuple[float, float]
Box = tuple[float, float, float, float]

# The ten corners of each outline, on a grid from 0 to 10. They are its keypoints.
OUTLINES = {
    "car": [(0, 8), (0, 5), (2, 4), (3, 1), (7, 1), (8, 4), (10, 5), (10, 8), (7, 10), (3, 10)],
    "duck": [(0, 3), (2, 0), (4, 1), (4, 4), (7, 5), (10, 3), (9, 8), (6, 10), (2, 9), (2, 4)],
    "aeroplane": [(0, 5), (3, 4), (6, 0), (6, 4), (10, 2), (9, 5), (10, 8), (6, 6), (6, 10), (3, 6)],
    "cat": [(1, 0), (4, 2), (6, 2), (9, 0), (9, 4), (10, 7), (7, 10), (3, 10), (0, 7), (1, 4)],
}
MARKS = ["red", "orange", "yellow", "lime", "cyan", "blue", "magenta", "white", "black", "pink"]


def canvas(rng: random.Random, width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width + rng.randrange(16), height + rng.randrange(12)), (90, rng.randrange(90, 150), 130))


def draw_outline(rng: random.Random, image: Image.Image, name: str, box: Box) -> list[Point]:
    """Draw an outline, turned and bent a little, inside (xmin, ymin, width, height), and return its corners."""
    left, top, width, height = box
    angle, scale = rng.uniform(-0.4, 0.4), rng.uniform(0.05, 0.06)
    corners = []
    for x, y in OUTLINES[name]:
        x, y = (x - 5 + rng.uniform(-0.5, 0.5)) * scale, (y - 5 + rng.uniform(-0.5, 0.5)) * scale
        x, y = x * math.cos(angle) - y * math.sin(angle), x * math.sin(angle) + y * math.cos(angle)
        corners.append((round(left + (0.5 + x) * width, 2), round(top + (0.5 + y) * height, 2)))
    draw = ImageDraw.Draw(image)
    draw.polygon(corners, fill=(190, 170, 120))
    for (x, y), colour in zip(corners, MARKS):
        draw.ellipse((x - 2.5, y - 2.5, x + 2, y + 2), fill=colour)
    return corners


def write(path: Path, content: str | bytes | Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path, optimize=True)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_mat(path: Path, points: list[Point]) -> None:
    stream = io.BytesIO()
    savemat(stream, {"pts_coord": np.array(points, float).T})
    write(path, b"MATLAB 5.0 MAT-file".ljust(116) + stream.getvalue()[116:])  # SciPy's own heading holds the time.


def write_voc_object(path: Path, image_id: str, box: Box, keypoints: list[tuple[str, Point]]) -> None:
    bounds = " ".join(f'{name}="{value}"' for name, value in zip(("xmin", "ymin", "width", "height"), box))
    rows = "".join(f'    <keypoint name="{name}" visible="1" x="{x}" y="{y}"/>\n' for name, (x, y) in keypoints)
    body = f"  <image>{image_id}</image>\n  <visible_bounds {bounds}/>\n  <keypoints>\n{rows}  </keypoints>\n"
    write(path, f"<annotation>\n{body}</annotation>\n")


def write_split_file(path: Path, splits: dict[str, list[list[str]]]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for split, lists in splits.items():
            array = np.empty(len(lists), object)
            for number, paths in enumerate(lists):
                array[number] = paths
            with archive.open(zipfile.ZipInfo(f"{split}.npy"), "w") as member:
                np.save(member, array)


def make_willow(rng: random.Random, folder: Path) -> None:
    for name in ("car", "duck"):
        for number in range(24):
            image, path = canvas(rng, 80, 60), folder / name.capitalize() / f"{name}_{number:03d}.png"
            write_mat(path.with_suffix(".mat"), draw_outline(rng, image, name, (0, 0, *image.size)))
            write(path, image.quantize(16))


def make_voc(rng: random.Random, folder: Path) -> None:
    """Each image has one object of each class. The first image's cat is truncated, so it is dropped."""
    splits: dict[str, list[list[str]]] = {"train": [[], []], "test": [[], []]}
    for number in range(11):
        image, image_id, objects = canvas(rng, 130, 64), f"2008_{number:06d}", ""
        for place, name in enumerate(("aeroplane", "cat")):
            box = tuple(round(start + rng.uniform(0, 4), 2) for start in (place * 64, 0, 58, 56))
            corners = [(f"corner_{n}", point) for n, point in enumerate(draw_outline(rng, image, name, box))]
            listed = f"{name}/{image_id}_{place + 1}.xml"
            write_voc_object(folder / "annotations" / listed, image_id, box, rng.sample(corners, rng.randint(6, 10)))
            splits["train" if number < 7 else "test"][place].append(listed)
            is_truncated = (number, name) == (0, "cat")
            objects += f"  <object><name>{name}</name><truncated>{is_truncated:d}</truncated></object>\n"
        write(folder / "VOC2011" / "Annotations" / f"{image_id}.xml", f"<annotation>\n{objects}</annotation>\n")
        write(folder / "VOC2011" / "JPEGImages" / f"{image_id}.jpg", image)
    write_split_file(folder / "voc2011_pairs.npz", splits)


def make_spair(rng: random.Random, folder: Path) -> None:
    """Pair files have `_` where the real ones have a colon, which Windows cannot check out."""
    for year, (split, count) in enumerate({"trn": 4, "val": 2, "test": 3}.items(), 2007):
        lines = []
        for name in ("aeroplane", "cat"):
            seen: dict[str, dict[int, list[int]]] = {}
            for number in range(count):
                image, stem = canvas(rng, 80, 60), f"{year}_{number:06d}"
                corners = enumerate(draw_outline(rng, image, name, (0, 0, *image.size)))
                seen[stem] = {n: [round(x), round(y)] for n, (x, y) in rng.sample(list(corners), 8)}
                write(folder / "JPEGImages" / name / f"{stem}.jpg", image)
            for stems in combinations(seen, 2):
                pair_id, (source, target) = f"{len(lines) + 1:06d}-{'-'.join(stems)}", shared_points(seen, stems)
                pair = {"category": name, "src_imname": f"{stems[0]}.jpg", "trg_imname": f"{stems[1]}.jpg"}
                pair |= {"src_kps": source, "trg_kps": target, "mirror": 0, "viewpoint_variation": len(lines) % 3}
                pair |= {"scale_variation": 0, "truncation": 0, "occlusion": 0}
                write(folder / "PairAnnotation" / split / f"{pair_id}_{name}.json", json.dumps(pair) + "\n")
                lines.append(f"{pair_id}:{name}\n")
            if count >= 3:
                stems = tuple(seen)[:3]
                triplet = {"category": name, "filename": f"{len(lines):06d}-{'-'.join(stems)}"}
                triplet |= {f"im{n}_kpts": points for n, points in enumerate(shared_points(seen, stems), 1)}
                write(folder / "TripletAnnotation" / split / f"{triplet['filename']}.json", json.dumps(triplet) + "\n")
        write(folder / "Layout" / "large" / f"{split}.txt", "".join(lines))


def shared_points(seen: dict[str, dict[int, list[int]]], stems: tuple[str, ...]) -> list[list[list[int]]]:
    shared = sorted(set.intersection(*(set(seen[stem]) for stem in stems)))
    return [[seen[stem][number] for number in shared] for stem in stems]


def main() -> None:
    for name in ("willow", "voc-keypoints", "spair"):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    make_willow(random.Random(0), FOLDER / "willow" / "WILLOW-ObjectClass")
    make_voc(random.Random(1), FOLDER / "voc-keypoints")
    make_spair(random.Random(2), FOLDER / "spair" / "SPair-71k")


if __name__ == "__main__":
    main()
