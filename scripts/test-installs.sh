#!/usr/bin/env bash
# Installs the wheel, the sdist and the git checkout with pip, each in a clean environment outside
# the checkout, and runs the main job there. Run by `make test-installs`.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYO3_PYTHON VIRTUAL_ENV
cd "$scratch"

# Usage: check NAME REQUIREMENT PATH_TO_USE
check() {
    echo "== installing from the $1"
    "$checkout/.venv/bin/python" -m venv "$1"
    PATH=$3 "$1/bin/pip" install --quiet --constraint "$checkout/constraints.txt" "$2"
    "$1/bin/python" -c 'import importlib.util as u; assert not u.find_spec("torch")'
    PATH=$3 "$1/bin/python" -I "$checkout/scripts/check_installed.py"
}

# With nothing on the path but the environment itself, there is no cargo to fall back on.
check wheel "$(echo "$checkout"/dist/*.whl)" "$scratch/wheel/bin"
echo "== the commands of the wheel"
# torch is gigabytes, so the checkout's copy is put behind the wheel's own packages.
packages='import site; print(site.getsitepackages()[0])'
wheel/bin/python -I "$checkout/scripts/check_commands.py" --without-extras
PATH=$scratch/wheel/bin wheel/bin/pip install --quiet --constraint "$checkout/constraints.txt" \
    "$(echo "$checkout"/dist/*.whl)[report]"
wheel/bin/python -I -c "import plotly"
"$checkout/.venv/bin/python" -c "$packages" >"$(wheel/bin/python -c "$packages")/with_torch.pth"
wheel/bin/python -I "$checkout/scripts/check_commands.py"

export CARGO_TARGET_DIR=$scratch/target
# These two check that the sources are complete. The wheel has been through the optimizer.
export CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off
check sdist "$(echo "$checkout"/dist/*.tar.gz)" "$PATH"
check repository "git+file://$checkout" "$PATH"
