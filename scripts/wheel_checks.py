"""The Python steps of `check-wheel.sh`. Each runs in a process of its own.

Third-party imports are inside the functions, as their presence and order are what is checked.
"""

import ctypes
import importlib
import importlib.util
import io
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

INSTALLED = Path(sysconfig.get_path("platlib")).resolve()
BUNDLED = INSTALLED / "ffcv_bridge.libs"
DECODER = INSTALLED / "ffcv_bridge/compiler/kernels/jpeg/_jpeg.abi3.so"


def borrow(wheel, folder):
    """Fill a folder with links to the installed packages that the wheel and torchvision need."""
    from packaging.requirements import Requirement

    def list_needs(distribution, extras=()):
        for need in map(Requirement, distribution.requires or ()):
            if not need.marker or any(need.marker.evaluate({"extra": e}) for e in ("", *extras)):
                yield need

    (information,) = (path for path in zipfile.Path(wheel).iterdir() if path.suffix == ".dist-info")
    pending = [Requirement("torchvision"), *list_needs(metadata.PathDistribution(information))]
    seen = set()
    entries = set()
    while pending:
        need = pending.pop()
        if need not in seen:
            seen.add(need)
            distribution = metadata.distribution(need.name)
            pending += list_needs(distribution, need.extras)
            names = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
            entries.update(map(distribution.locate_file, names))
    Path(folder).mkdir()
    for entry in entries:
        Path(folder, entry.name).symlink_to(entry)


def list_mapped_libjpegs():
    lines = Path("/proc/self/maps").read_text().splitlines()
    paths = {Path(line.split(maxsplit=5)[-1]) for line in lines}
    return {path for path in paths if path.name.startswith(("libjpeg", "libturbojpeg"))}


def make_photo(seed):
    import numpy as np
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((161, 119))


def run_alone():
    """Use each route without FFCV and OpenCV, and check that no system libjpeg was loaded."""
    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    import ffcv_bridge

    assert Path(ffcv_bridge.__file__).resolve().is_relative_to(INSTALLED), ffcv_bridge.__file__
    for name in ("ffcv", "cv2"):
        assert not importlib.util.find_spec(name), f"The wheel requires {name}"

    Path("photos/class").mkdir(parents=True)
    make_photo(0).save("photos/class/baseline.jpg")
    make_photo(1).save("photos/class/progressive.jpg", progressive=True)  # For libjpeg.
    make_photo(2).save("photos/class/rgb.png")
    transform = transforms.Compose([transforms.CenterCrop(64), transforms.ToTensor()])
    folder = ImageFolder("photos", transform)
    expected, _ = next(iter(DataLoader(folder, 3)))

    ffcv_bridge.write("photos", "photos.beton")
    stored = ffcv_bridge.Dataset("photos.beton", transform)
    routes = {
        "compile": DataLoader(ffcv_bridge.compile(folder), 3, num_workers=1),
        "Dataset": DataLoader(stored, 3),
        "Loader": ffcv_bridge.Loader("photos.beton", 3, pipelines={"image": [transform]}),
    }
    for name, loader in routes.items():
        images, _ = next(iter(loader))
        assert torch.equal(images, expected), f"{name} gives other pixels than torchvision"

    folders = {path.parent for path in list_mapped_libjpegs()}
    assert BUNDLED in folders, folders
    assert all(path.suffix == ".libs" for path in folders), f"Not all from wheels: {folders}"


def decode_after(*modules):
    """Load the modules in order, and check that every decoder works, and ours with its own copy."""
    for name in modules:
        if name == "decoder":  # By its path, as the package would import Pillow first.
            decoder = ctypes.CDLL(DECODER)
        else:
            importlib.import_module(name)

    import cv2
    import numpy as np
    import torch
    from ffcv import libffcv
    from PIL import Image
    from torchvision.io import decode_jpeg

    from ffcv_bridge.compiler.kernels.jpeg import native

    # A libjpeg in the global scope would be preferred to the decoder's own dependency.
    assert not hasattr(ctypes.CDLL(None), "jpeg_read_header"), "A libjpeg was loaded globally"
    (bundled,) = BUNDLED.glob("libjpeg*")
    addresses = {
        ctypes.cast(library.jpeg_read_header, ctypes.c_void_p).value
        for library in (decoder, ctypes.CDLL(bundled))
    }
    assert len(addresses) == 1, "The decoder uses another libjpeg than the wheel's"

    make_photo(0).save(file := io.BytesIO(), "JPEG", progressive=True)  # For libjpeg.
    expected = np.asarray(Image.open(file))
    height, width, _ = expected.shape
    content = np.frombuffer(file.getvalue(), np.uint8)
    assert np.array_equal(native.decode_rows(file.getvalue(), height, width, height), expected)
    assert np.array_equal(cv2.imdecode(content, cv2.IMREAD_COLOR)[..., ::-1], expected)
    assert np.array_equal(decode_jpeg(torch.tensor(content)).permute(1, 2, 0), expected)
    from_ffcv = np.zeros_like(expected)
    assert libffcv.imdecode(content, from_ffcv, height, width, height, width) == 0
    assert np.abs(from_ffcv.astype(int) - expected).mean() < 4  # It uses a faster inverse DCT.


if __name__ == "__main__":
    steps = {"borrow": borrow, "run-alone": run_alone, "decode-after": decode_after}
    steps[sys.argv[1]](*sys.argv[2:])
