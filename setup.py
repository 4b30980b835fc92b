"""Builds the JPEG and PNG decoders. Everything else is declared in pyproject.toml."""

import re
import shlex
import subprocess
from pathlib import Path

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


def prefer_this_libjpeg():
    """Return linker options that bind the decoder to the libjpeg that it is built against.

    The wheels of torchvision 0.20 and earlier bring a plain libjpeg with the soname of Debian's
    libjpeg-turbo. Once that is imported, the dynamic loader would reuse it, and it lacks functions
    that we need. An auxiliary library is loaded by its path, and is ignored if it is not there.
    """
    folder = " ".join(ask_pkg_config("--variable=libdir"))
    library = re.match(r".*\.so\.\d+", str(Path(folder, "libjpeg.so").resolve()))
    return [f"-Wl,--auxiliary={library[0]}"] if library else []


def list_sources(pattern):
    return sorted(str(path) for path in Path("ffcv_bridge/compiler/kernels").glob(pattern))


def declare_codec(name, compile_options=(), link_options=()):
    return Extension(
        f"ffcv_bridge.compiler.kernels.{name}._{name}",
        list_sources(f"{name}/*.c"),
        depends=list_sources("*/*.h"),
        extra_compile_args=["-O3", "-fvisibility=hidden", *compile_options],
        extra_link_args=list(link_options),
        py_limited_api=True,
    )


libjpeg_options = ask_pkg_config("--cflags"), ask_pkg_config("--libs") + prefer_this_libjpeg()
setup(
    ext_modules=[declare_codec("jpeg", *libjpeg_options), declare_codec("png")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # One wheel for every later Python.
)
