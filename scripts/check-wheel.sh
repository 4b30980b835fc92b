#!/bin/sh
# Builds a wheel from the sdist, and runs the demo from it outside the checkout.
# Its environment borrows only the dependencies from .venv, which saves installing torch again.
set -eu

checkout=$(pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

.venv/bin/python -m build --outdir "$work" . >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
cd "$work"
"$checkout/.venv/bin/python" -m venv env
env/bin/pip install --quiet --no-deps ./*.whl
installed=$(env/bin/python -c "$packages")
"$checkout/.venv/bin/python" -c "$packages" >"$installed/borrowed.pth"

test -f "$installed/ffcv_bridge/py.typed"
test -f "$installed/ffcv_bridge/adapters/registry.py"
test -f "$installed"/ffcv_bridge-*.dist-info/licenses/LICENSE
test "$(cat "$installed"/ffcv_bridge-*.dist-info/top_level.txt)" = ffcv_bridge
test ! -e "$installed/adapters"
env/bin/python -c 'import ffcv_bridge, sys; assert ffcv_bridge.__file__.startswith(sys.prefix)'
env/bin/ffcv-bridge demo --seconds 0
test -s demo.png
