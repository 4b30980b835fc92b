#!/bin/sh
# Builds the sdist, and from it a wheel that holds a copy of this machine's libjpeg-turbo.
# The wheel replaces any earlier one in dist/.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

quietly() {
    "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2; exit 1; }
}

quietly env FFCV_BRIDGE_BUNDLE_LIBJPEG=1 python -m build --outdir "$work" .
rm -f dist/ffcv_bridge-*.whl
quietly auditwheel repair --wheel-dir dist "$work"/*.whl
ls dist/*.whl
