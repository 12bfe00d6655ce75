#!/usr/bin/env bash
# Runs the tests with every direct dependency at the lower bound that pyproject.toml declares. Arguments go to pytest.
# Extras are left out, and their tests skip.
# The environment takes several GB and is kept for the next run: OLDEST_VENV says where, and PYTHON makes it.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${OLDEST_VENV:-build/oldest-venv}

[ -x "$venv/bin/python" ] || "${PYTHON:-python3.11}" -m venv "$venv"
"$venv/bin/python" - >"$venv/oldest.txt" <<'PYTHON'
import re
import sys
import tomllib

with open("pyproject.toml", "rb") as file:
    requirements = tomllib.load(file)["project"]["dependencies"]
for requirement in requirements:
    bound = re.match(r"([\w.-]+)\s*>=\s*([\w.]+)", requirement)
    if not bound:
        sys.exit(f"pyproject.toml: {requirement!r} has no lower bound. Write it as name>=version.")
    print(f"{bound[1]}=={bound[2]}")
PYTHON

# Wheels only: a bound that needs a compiler is not one that users can install.
"$venv/bin/python" -m pip install --quiet --only-binary :all: --requirement "$venv/oldest.txt" \
    boto3 flask flask-cors hypothesis "moto[s3]" psutil pytest torchvision
"$venv/bin/python" -m pip install --quiet --no-deps --editable .
exec "$venv/bin/python" -m pytest "$@"
