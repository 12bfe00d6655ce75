# Person keypoints for torchvision's Keypoint R-CNN, which resizes and normalises by itself.
# For the real dataset: shardforge build recipes/coco-keypoints.yaml --root /data/coco
root: sample-data/coco
output: ../shards/coco-keypoints
splits:
  train:
    source:
      type: Coco
      images: train2017
      annotations: annotations/person_keypoints_train2017.json
      keypoints: true
      drop_empty: true
      exif: ignore
    runtime:
      - {type: RandomHorizontalFlip}  # Swaps left and right joints.
    loader: {shuffle: true, group_by_aspect_ratio: true, collate: Torchvision}
  val:
    source:
      type: Coco
      images: val2017
      annotations: annotations/person_keypoints_val2017.json
      keypoints: true
      exif: ignore
    loader: {collate: Torchvision}
