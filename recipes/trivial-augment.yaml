# Classification with TrivialAugment, rotation and flips, as Lornatang's PyTorch classifiers train and validate.
# For the real dataset: shardforge build recipes/trivial-augment.yaml --root /data/imagenet
root: sample-data/imagenet
output: ../shards/trivial-augment
splits:
  train:
    source: {type: ImageFolder, images: train}
    runtime:
      - {type: RandomResizedCrop, size: 224}
      - {type: TrivialAugmentWide}
      - {type: RandomRotation, degrees: [0, 270]}
      - {type: RandomHorizontalFlip}
      - {type: RandomVerticalFlip}
      - {type: Normalize}
    loader: {shuffle: true}
  val:
    source: {type: ImageFolder, images: val}
    offline:
      - {type: Resize, size: [256, 256]}  # This pipeline does not keep the aspect ratio.
      - {type: CenterCrop, size: 224}
    runtime:
      - {type: Normalize}
