# Graph matching on PascalVOC 2011 with the Berkeley keypoints. For the real dataset, add --root with the folder that
# holds VOC2011/, annotations/ and voc2011_pairs.npz.
root: sample-data/voc-keypoints
output: ../shards/voc-keypoints
splits:
  train:
    source: {type: VocKeypoints, split: train, size: 256}
    runtime:
      - {type: Normalize}
    loader: {shuffle: true, pairs: {k: 2, mode: intersection, length: 1000}}
  test:
    source: {type: VocKeypoints, split: test, size: 256}
    runtime:
      - {type: Normalize}
    loader: {pairs: {k: 2, mode: intersection, length: 1000}}  # Unshuffled, so every pass has the same draws.
