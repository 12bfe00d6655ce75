"""Read built shards with a WebDataset pipeline of your own.

shardforge build recipes/imagenet.yaml
python scripts/examples/stock_webdataset.py shards/imagenet/val/*.tar
"""

import sys

import webdataset

import shardforge


def pipeline(urls: list[str]) -> webdataset.WebDataset:
    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).compose(shardforge.decode_samples)
    return samples.to_tuple("key", "image", "gt_label").batched(8)


if __name__ == "__main__":
    for _, images, labels in pipeline(sys.argv[1:]):
        print(images.shape, labels)
