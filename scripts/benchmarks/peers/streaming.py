"""Loaders that stream the original files from archives: webdataset, and LitData (`pip install litdata`)."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import Epoch, Setting, data_loader, quietly
from benchmarks.peers import MEAN, STD


def webdataset_training(setting: Setting, folder: Path, steps: Callable[[Image.Image], Any]) -> Epoch:
    files = ImageFolder(folder).samples
    per_shard = -(-len(files) // (4 * setting.workers))
    with webdataset.ShardWriter(str(setting.scratch / "wds-%03d.tar"), maxcount=per_shard, verbose=0) as writer:
        for number, (path, label) in enumerate(files):
            writer.write({"__key__": str(number), "jpg": Path(path).read_bytes(), "cls": label})
    urls = sorted(map(str, setting.scratch.glob("wds-*.tar")))
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).to_tuple("jpg", "cls")
    return data_loader(
        setting, samples.map_tuple(lambda data: steps(Image.open(io.BytesIO(data)).convert("RGB")), int), 64
    )


def litdata_training(setting: Setting, folder: Path) -> Epoch:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    output = str(setting.scratch / "litdata")
    with quietly():
        litdata.optimize(_file_and_label, ImageFolder(folder).samples, output, chunk_bytes="64MB", start_method="fork")
    steps = v2.Compose(
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    )

    def transform(item: Any) -> Any:
        return steps(decode_image(torch.frombuffer(bytearray(item[0]), dtype=torch.uint8), "RGB")), item[1]

    dataset = litdata.StreamingDataset(output, shuffle=True, transform=transform)
    batches = litdata.StreamingDataLoader(dataset, batch_size=64, num_workers=setting.workers)
    return lambda: (images.to(setting.device) for images, _ in batches)


def _file_and_label(sample: tuple[str, int]) -> tuple[bytes, int]:
    return Path(sample[0]).read_bytes(), sample[1]
