"""Suggests a fix when FFCV, OpenCV or our decoders cannot be imported."""

HEADLESS = (
    "pip uninstall -y opencv-python opencv-python-headless && pip install opencv-python-headless"
)
_REBUILD = "pip install --force-reinstall --no-cache-dir --no-deps"
_FFCV_LIBRARIES = (
    "Run: apt-get install --no-install-recommends libopencv-dev libturbojpeg0-dev, or activate "
    f"the conda environment that has them. If that does not help: {_REBUILD} ffcv"
)
# Keyed by a substring of the import error. The first match wins.
_REMEDIES = {
    "libGL": f"OpenCV's wheel needs a display library. Run: apt-get install libgl1, or: {HEADLESS}",
    "libgthread": f"OpenCV's wheel needs GLib. Run: apt-get install libglib2.0-0, or: {HEADLESS}",
    "libxcb": f"OpenCV's wheel needs a display library. Run: {HEADLESS}",
    "cv2": f"OpenCV's wheel is missing or broken. Run: {HEADLESS}",
    "distutils": "FFCV needs distutils, which setuptools has. Run: pip install setuptools",
    "_jpeg": f"Our JPEG decoder was not built here. In the checkout, run: {_REBUILD} .",
    "_png": f"Our PNG decoder was not built here. In the checkout, run: {_REBUILD} .",
    "libopencv": _FFCV_LIBRARIES,
    "libturbojpeg": _FFCV_LIBRARIES,
    "cannot open shared object": "Install the system's package that has this library",
    "ffcv": f"FFCV was built against other libraries than it finds. Run: {_REBUILD} ffcv",
}


def find_remedy(error: str) -> str:
    found = (remedy for word, remedy in _REMEDIES.items() if word in error)
    return next(found, "Run `pip check`, and reinstall the packages that it names")
