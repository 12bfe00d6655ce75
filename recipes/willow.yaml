# Graph matching on Willow ObjectClass. For the real dataset: shardforge build recipes/willow.yaml --root /data/willow
root: sample-data/willow
output: ../shards/willow
splits:
  train:
    source: {type: Willow, split: train, size: 256}
    runtime:
      - {type: Normalize}
    loader: {shuffle: true, pairs: {k: 2, mode: all, length: 1000}}
  test:
    source: {type: Willow, split: test, size: 256}
    runtime:
      - {type: Normalize}
    loader: {pairs: {k: 2, mode: all, length: 1000}}  # Unshuffled, so every pass has the same draws.
