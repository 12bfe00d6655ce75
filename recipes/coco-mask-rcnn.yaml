# Instance masks for torchvision's Mask R-CNN, which resizes and normalises by itself.
# For the real dataset: shardforge build recipes/coco-mask-rcnn.yaml --root /data/coco
root: sample-data/coco
output: ../shards/coco-mask-rcnn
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
      - {type: RandomHorizontalFlip}
    loader: {shuffle: true, group_by_aspect_ratio: true, collate: Torchvision}
  val:
    source:
      type: Coco
      images: val2017
      annotations: annotations/instances_val2017.json
      masks: true
      exif: ignore
    loader: {collate: Torchvision}
