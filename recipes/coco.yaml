# COCO detection with DETR's pipelines. For the real dataset: shardforge build recipes/coco.yaml --root /data/coco
root: sample-data/coco
output: ../shards/coco
splits:
  train:
    source:
      type: Coco
      images: train2017
      annotations: annotations/instances_train2017.json
      drop_empty: true
      exif: ignore  # COCO's annotations describe the pixels as they are stored.
    offline:
      - {type: LimitSize, max_size: 1333}
    runtime:
      - {type: RandomHorizontalFlip}
      - type: RandomSelect
        transforms1: []
        transforms2:
          - {type: RandomShortestSize, min_size: [400, 500, 600], interpolation: bicubic}
          - {type: RandomSizeCrop, min_size: 384, max_size: 600}
      - type: RandomShortestSize
        min_size: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
        max_size: 1333
        interpolation: bicubic
      - {type: Normalize}
    loader: {shuffle: true, collate: {type: Detection, size_divisor: 32}}
  val:
    source: {type: Coco, images: val2017, annotations: annotations/instances_val2017.json, exif: ignore}
    runtime:
      - {type: Resize, size: 800, max_size: 1333, interpolation: bicubic}
      - {type: Normalize}
    loader: {collate: {type: Detection, size_divisor: 32}}
