"""Builds the JPEG and PNG decoders. Everything else is declared in pyproject.toml."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Set by `make wheel`, which goes on to copy libjpeg into the wheel under a name of its own.
IS_BUNDLING = bool(os.environ.get("FFCV_BRIDGE_BUNDLE_LIBJPEG"))

PROBE = """
#include <Python.h>
#include <jpeglib.h>
#ifndef LIBJPEG_TURBO_VERSION
#error "this libjpeg is not libjpeg-turbo"
#endif
"""
REMEDY = """
Building ffcv-bridge needs a C compiler, and the headers of Python and libjpeg-turbo. Run one of:
  sudo apt-get install gcc libc6-dev libjpeg-dev python3-dev
  conda install -c conda-forge c-compiler libjpeg-turbo
For a libjpeg-turbo in another folder, set CPPFLAGS and LDFLAGS."""


class BuildCodecs(build_ext):
    def build_extension(self, extension):
        if "jpeg" in extension.libraries:
            linked_files = self.probe_libjpeg()
            if not IS_BUNDLING:
                extension.extra_link_args = prefer_this_libjpeg(linked_files)
        super().build_extension(extension)

    def probe_libjpeg(self):
        """Link a tiny library to libjpeg, and return the linker's list of the files it read."""
        compiler = self.compiler
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(PROBE)
            try:
                objects = compiler.compile([str(source)], output_dir=folder)
                folders = [f"-L{path}" for path in compiler.library_dirs]
                options = ["-ljpeg", "-Wl,--trace", "-o", source.with_suffix(".so")]
                command = [*compiler.linker_so, *objects, *folders, *options]
                return subprocess.check_output(command, text=True)
            except (CompileError, OSError, subprocess.CalledProcessError) as error:
                raise SystemExit(f"{error}\n{REMEDY}") from None


def prefer_this_libjpeg(linked_files):
    """Return linker options that bind the decoder to the libjpeg that it is built against.

    The wheels of torchvision 0.20 and earlier bring a plain libjpeg with the soname of Debian's
    libjpeg-turbo. Once that is imported, the dynamic loader would reuse it, and it lacks functions
    that we need. An auxiliary library is loaded by its path, and is ignored if it is not there.
    """
    link = re.search(r"/.*libjpeg\.so", linked_files)
    library = link and re.match(r".*\.so\.\d+", str(Path(link[0]).resolve()))
    return [f"-Wl,--auxiliary={library[0]}"] if library else []


def list_sources(pattern):
    return sorted(str(path) for path in Path("ffcv_bridge/compiler/kernels").glob(pattern))


def declare_codec(name, libraries=()):
    return Extension(
        f"ffcv_bridge.compiler.kernels.{name}._{name}",
        list_sources(f"{name}/*.c"),
        depends=list_sources("*/*.h"),
        libraries=list(libraries),
        extra_compile_args=["-O3", "-fvisibility=hidden"],
        py_limited_api=True,
    )


setup(
    ext_modules=[declare_codec("jpeg", ["jpeg"]), declare_codec("png")],
    cmdclass={"build_ext": BuildCodecs},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # One wheel for every later Python.
)
