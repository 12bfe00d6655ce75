# Graph matching on SPair-71k. For the real dataset: shardforge build recipes/spair.yaml --root /data/SPair-71k
root: sample-data/spair
output: ../shards/spair
splits:
  train:
    source: {type: SPair71k, split: train, layout: large, size: 256}
    runtime:
      - {type: Normalize}
    loader: {shuffle: true, pairs: {length: 1000}}  # Random draws, in which the classes count equally.
  val:  # With no length, an epoch has each listed pair once.
    source: {type: SPair71k, split: val, layout: large, size: 256}
    runtime:
      - {type: Normalize}
  test:
    source: {type: SPair71k, split: test, layout: large, size: 256}
    runtime:
      - {type: Normalize}
