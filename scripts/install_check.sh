#!/usr/bin/env bash
# Install a wheel, and then the committed tree by its git URL, outside the checkout; run the demo from each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
venv/bin/pip install --quiet dist/cubesep-*.whl
venv/bin/cubesep demo from-wheel

venv/bin/pip uninstall --quiet --yes cubesep
venv/bin/pip install --quiet "git+file://$checkout"
venv/bin/cubesep demo from-git
venv/bin/cubesep init planck2015 >/dev/null
