#!/bin/sh
# Installs what FFCV and our JPEG decoder are built against, or says how to.
set -eu

python=${PYTHON:-python3}
packages="build-essential pkg-config libopencv-dev libturbojpeg0-dev libjpeg-dev libgl1"
conda_packages="cxx-compiler pkg-config 'libopencv<5' libjpeg-turbo"

has_libraries() {
    command -v c++ >/dev/null && command -v pkg-config >/dev/null &&
        pkg-config --exists opencv4 libturbojpeg libjpeg
}

# Debian's own Python comes without its headers and without venv.
has_whole_python() {
    "$python" -c 'import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null
}

has_libraries && has_whole_python && exit 0
has_whole_python || packages="$packages python3-dev python3-venv"

if command -v apt-get >/dev/null; then
    [ "$(id -u)" = 0 ] && as_root="" || as_root="sudo -n"
    if $as_root true 2>/dev/null; then
        $as_root apt-get update
        # shellcheck disable=SC2086
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages
        has_libraries && has_whole_python && exit 0
    fi
fi

cat >&2 <<MESSAGE
FFCV is built against OpenCV and libjpeg-turbo, with a compiler, pkg-config and Python's headers.
Some of these are missing. Install them with one of the following, then run make again.

  sudo apt-get update && sudo apt-get install --no-install-recommends $packages

  conda install -c conda-forge $conda_packages
  export PKG_CONFIG_PATH="\$CONDA_PREFIX/lib/pkgconfig"
MESSAGE
exit 1
