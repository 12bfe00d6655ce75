#!/usr/bin/env bash
# Installs shardforge into .venv, builds the bundled COCO sample and reads its batches.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable .
.venv/bin/shardforge build recipes/coco.yaml
.venv/bin/python - <<'PYTHON'
import shardforge

for batch in shardforge.loader("shards/coco/train", batch_size=4):
    print("image", list(batch["image"].shape), "boxes", [len(target["boxes"]) for target in batch["target"]])
PYTHON
