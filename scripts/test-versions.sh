#!/usr/bin/env bash
# Tests the wheel in dist/ with the oldest libraries that pyproject.toml allows, and on the newest
# Python. Needs micromamba. Run by `make test-versions`; arguments go to pytest.
set -euo pipefail
root=$PWD/target/versions
wheel=$(echo "$PWD"/dist/*.whl)
uv=$PWD/.venv/bin/uv
mkdir -p "$root"

echo "== the newest Python"
[ -d "$root/newest" ] || micromamba create --quiet --yes --prefix "$root/newest" \
    --channel conda-forge python
"$uv" pip install --quiet --python "$root/newest/bin/python" --reinstall-package tallyboard "$wheel"
"$root/newest/bin/python" --version
"$root/newest/bin/python" -I scripts/check_installed.py

echo "== the oldest libraries"
[ -d "$root/oldest" ] || "$uv" venv --quiet --python .venv "$root/oldest"
# Each lower bound becomes a pin.
grep -oE '"(fsspec|gcsfs|numpy|pillow|plotly|s3fs|tensorboard|torch)>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' |
    tee "$root/oldest.txt"
# That TensorBoard imports pkg_resources, which later versions of setuptools lack.
"$uv" pip install --quiet --python "$root/oldest" --reinstall-package tallyboard "$wheel" \
    --requirements "$root/oldest.txt" \
    "setuptools<81" jax matplotlib ml-dtypes "moto[server]" omegaconf onnx pandas psutil pytest \
    pytest-timeout soundfile tensorboardX
"$root/oldest/bin/python" -I scripts/check_installed.py
# Left out: where the old numpy or torch, which are the reference, differ from the current ones at
# the edge of float precision; freed storage, which that torch refuses itself; FSDP2, which it cannot
# run on a CPU; gradients inside compiled code, which it cannot tap; and the kernel, for which its
# Triton is too old.
left_out="histc_corner_cases or (bad_input and (20 or test_device)) or freed or fsdp or test_distributed"
left_out+=" or test_triton or (test_inside_compiled and not (cannot_tap or (eager_mode and False)))"
"$root/oldest/bin/pytest" --tb=short -k "not ($left_out)" \
    tests/{facade,histogram,input,summaries,compat,training,report,log/spooling} tests/cli/test_commands.py "$@"
