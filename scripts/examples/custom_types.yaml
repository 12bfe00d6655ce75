# shardforge build scripts/examples/custom_types.yaml --import scripts/examples/custom_types.py
root: ../..
output: ../../shards/custom
splits:
  train:
    source: {type: CsvTable, table: scripts/examples/custom_types.csv}
    runtime:
      - {type: CenterCrop, size: 64}
      - {type: Speckle, share: 0.1}
