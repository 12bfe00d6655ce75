# ImageNet classification. For the real dataset: shardforge build recipes/imagenet.yaml --root /data/imagenet
root: sample-data/imagenet
output: ../shards/imagenet
splits:
  train:
    source: {type: ImageFolder, images: train}
    runtime:
      - {type: RandomResizedCrop, size: 224}
      - {type: RandomHorizontalFlip}
      - {type: Normalize}
    loader: {shuffle: true}
  val:
    source: {type: ImageFolder, images: val}
    offline:  # The same in every epoch, so it is done once.
      - {type: Resize, size: 256}
      - {type: CenterCrop, size: 224}
    runtime:
      - {type: Normalize}
