"""Builds the JPEG decoder. Everything else is declared in pyproject.toml."""

import shlex
import subprocess

from setuptools import Extension, setup


def ask_pkg_config(option):
    try:
        return shlex.split(subprocess.check_output(["pkg-config", option, "libjpeg"], text=True))
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(
            "ffcv-bridge needs pkg-config and the headers of libjpeg-turbo. Install them with\n"
            "  sudo apt-get install pkg-config libjpeg-dev\n"
            "or\n"
            "  conda install -c conda-forge pkg-config libjpeg-turbo"
        ) from None


setup(
    ext_modules=[
        Extension(
            "ffcv_bridge.kernels._jpeg",
            ["ffcv_bridge/kernels/jpeg.c"],
            extra_compile_args=ask_pkg_config("--cflags"),
            extra_link_args=ask_pkg_config("--libs"),
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # One wheel for every later Python.
)
