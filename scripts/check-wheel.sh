#!/bin/sh
# Installs the wheel that is given, and runs it outside the checkout: first with only its declared
# dependencies and no compiler, and then beside FFCV. Both borrow packages from .venv, which saves
# installing torch again.
set -eu

wheel=$(realpath "$1")
checks=$(pwd)/scripts/wheel_checks.py
developer_python=$(pwd)/.venv/bin/python
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"$developer_python" -m venv --without-pip env
installed=$(env/bin/python -c "$packages")

echo "With only the declared dependencies and torchvision, and no programs on PATH"
"$developer_python" "$checks" borrow "$wheel" "$work/borrowed"
echo "$work/borrowed" >"$installed/borrowed.pth"
PATH=$work/env/bin "$developer_python" -m pip --python env/bin/python \
    install --quiet --no-index --only-binary :all: "$wheel"
test -f "$installed/ffcv_bridge/py.typed"
test -f "$installed/ffcv_bridge/adapters/registry.py"
for licence in LICENSE NOTICE licenses/libjpeg-turbo/LICENSE.md licenses/libjpeg-turbo/README.ijg; do
    test -s "$installed"/ffcv_bridge-*.dist-info/licenses/$licence
done
test "$(cat "$installed"/ffcv_bridge-*.dist-info/top_level.txt)" = ffcv_bridge
test ! -e "$installed/adapters"
PATH=$work/env/bin python "$checks" run-alone
PATH=$work/env/bin ffcv-bridge doctor

echo "Beside the other copies of libjpeg"
"$developer_python" -c "$packages" >"$installed/borrowed.pth"
env/bin/python "$checks" decode-after decoder PIL.Image cv2 torchvision ffcv
env/bin/python "$checks" decode-after ffcv torchvision cv2 PIL.Image decoder
env/bin/ffcv-bridge demo --seconds 0
test -s demo.png
