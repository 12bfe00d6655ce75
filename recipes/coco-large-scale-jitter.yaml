# Instance masks with large-scale jitter: a scale from 0.1 to 2, then a fixed 1024×1024 crop.
# For the real dataset: shardforge build recipes/coco-large-scale-jitter.yaml --root /data/coco
root: sample-data/coco
output: ../shards/coco-large-scale-jitter
splits:
  train:
    source:
      type: Coco
      images: train2017
      annotations: annotations/instances_train2017.json
      masks: true
      drop_empty: true
      exif: ignore
    runtime:
      - {type: ScaleJitter, target_size: 1024, scale_range: [0.1, 2.0]}
      - {type: RandomCrop, size: 1024, pad_if_needed: true, fill: [123, 117, 104]}
      - {type: RandomHorizontalFlip}
      - {type: SanitizeBoundingBoxes}
      - {type: Normalize}
    loader: {shuffle: true, collate: {type: Detection, size_divisor: 32}}
  val:
    source:
      type: Coco
      images: val2017
      annotations: annotations/instances_val2017.json
      masks: true
      exif: ignore
    runtime:
      - {type: Resize, size: null, max_size: 1024}
      - {type: Normalize}
    loader: {collate: {type: Detection, size_divisor: 32}}
