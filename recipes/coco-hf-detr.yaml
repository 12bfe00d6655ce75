# Boxes for DETR in Hugging Face Transformers, with the original's bilinear pipelines.
# For the real dataset: shardforge build recipes/coco-hf-detr.yaml --root /data/coco
root: sample-data/coco
output: ../shards/coco-hf-detr
splits:
  train:
    source:
      type: Coco
      images: train2017
      annotations: annotations/instances_train2017.json
      drop_empty: true
      exif: ignore
    runtime:
      - {type: RandomHorizontalFlip}
      - type: RandomSelect
        transforms1: []
        transforms2:
          - {type: RandomShortestSize, min_size: [400, 500, 600]}
          - {type: RandomSizeCrop, min_size: 384, max_size: 600}
      - {type: RandomShortestSize, min_size: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800], max_size: 1333}
      - {type: Normalize}
    loader: {shuffle: true, collate: HFDetr}
  val:
    source:
      type: Coco
      images: val2017
      annotations: annotations/instances_val2017.json
      exif: ignore
    runtime:
      - {type: Resize, size: 800, max_size: 1333}
      - {type: Normalize}
    loader: {collate: HFDetr}
