"""Check an installed shardforge as a newcomer would use it: init, build, preview and a loader loop on each dataset.

    python scripts/check_install.py DATASET... [--python /path/to/venv/bin/python] [--every-layout] [--keep DIR]

Each DATASET is one dataset's folder. Everything runs in a temporary folder, and no recipe is edited. This script needs
only the standard library. It exits with 1 if any step fails.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LOOP = """
import sys, shardforge
for url in sys.argv[1:]:
    with shardforge.loader(url, 4) as loader:
        sizes = [len(batch["key"]) for batch in loader]
        if not sizes or len(sizes) != len(loader):
            sys.exit(f"{url} gave {len(sizes)} batches, and its length is {len(loader)}.")
    print(sum(sizes))
"""


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def check(python, dataset, layout, folder):
    """Return the names of the other layouts that init found."""
    folder.mkdir(parents=True)
    # The console script is what users type, so take it where the installation has one.
    script = shutil.which("shardforge", path=os.path.dirname(python))
    shardforge = [script] if script else [python, "-m", "shardforge"]
    found = json.loads(run(folder, *shardforge, "init", dataset, "--json", *(["--layout", layout] if layout else [])))
    run(folder, *shardforge, "preview", "recipe.yaml", "-o", "recipe.png")
    run(folder, *shardforge, "build", "recipe.yaml")
    run(folder, *shardforge, "preview", found["output"], "-o", "shards.png")
    for name in ("recipe.png", "shards.png"):
        if not (folder / name).read_bytes().startswith(b"\x89PNG"):
            raise ValueError(f"{name} is not a PNG file.")
    counts = run(folder, python, "-c", LOOP, *(os.path.join(found["output"], split) for split in found["splits"]))
    loaded = dict(zip(found["splits"], map(int, counts.split()), strict=True))
    if found["task"] != "matching" and loaded != found["splits"]:  # Pairs are drawn, so their number is another.
        raise ValueError(f"init listed {found['splits']}, but the loader gave {loaded}.")
    print(f"ok      {dataset} as {found['layout']}: loaded {loaded}", flush=True)
    return list(found["others"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", metavar="DATASET", type=os.path.abspath)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has shardforge installed")
    parser.add_argument("--every-layout", action="store_true", help="also check the layouts that init did not choose")
    parser.add_argument("--keep", metavar="DIR", help="work in this new folder, and leave the pictures there")
    arguments = parser.parse_args()
    python, failures = os.path.abspath(shutil.which(arguments.python) or arguments.python), 0
    with tempfile.TemporaryDirectory() as scratch:
        print("Checking", run(scratch, python, "-c", "import shardforge; print(shardforge.__path__[0])").strip())
        for number, dataset in enumerate(arguments.datasets):
            layouts = [None]
            for layout in layouts:
                folder = Path(arguments.keep or scratch, f"{number}-{Path(dataset).name}", layout or "default")
                try:
                    others = check(python, dataset, layout, folder)
                except (subprocess.CalledProcessError, ValueError, OSError) as error:
                    print(f"FAILED  {dataset} {layout or ''}\n{getattr(error, 'stderr', None) or error}", flush=True)
                    failures += 1
                else:
                    layouts += others if arguments.every_layout and layout is None else []
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
