"""The uint8 resize at every size that changes its path, with each processor's instructions."""

import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.loading import finish_script, start_script

from ffcv_bridge.compiler.codegen import executable
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.kernels.lowering import PixelFormat

# Around the side of a block and the width of each vector, in grey and in RGB pixels.
SIDES = 1, 2, 5, 6, 10, 11, 15, 16, 17, 21, 22, 31, 32, 33, 47, 63, 64, 65, 81, 129, 300
FILTERS = "box", "bilinear", "bicubic", "lanczos"


def resize_in_pillow(image, height, width, filter):
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    resized = picture.resize((width, height), Image.Resampling[filter.upper()])
    return np.asarray(resized).reshape(height, width, -1)


def resize_in_torch(image, height, width, filter):
    batch = torch.from_numpy(image).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(batch, (height, width), mode=filter, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


CASES = [("pillow", filter) for filter in FILTERS] + [("torch", "bilinear"), ("torch", "bicubic")]


def compare(library, filter, channels):
    random = np.random.default_rng(channels)
    resize = d.Resize(e.argument(0), e.argument(1), d.Resampling(filter, library))
    program = ProgramBuilder.start(PixelFormat(channels)).add((resize,)).finish()
    for number in range(150):
        *size, height, width = random.choice(SIDES, 4).tolist()
        image = random.integers(0, 256, (*size, channels), np.uint8)
        if number % 2:  # Hard edges overshoot, and are clipped.
            image = image // 128 * 255
        source = executable.SourceImage(image, image.shape[:2], PixelFormat(channels))
        memory = executable.allocate_bytes(height * width * channels)

        program.run_one(source, memory.ctypes.data, np.array([height, width], float).tobytes())

        actual = memory.reshape(height, width, channels)
        expected = {"pillow": resize_in_pillow, "torch": resize_in_torch}[library]
        message = f"{size} to {[height, width]}"
        np.testing.assert_array_equal(actual, expected(image, height, width, filter), message)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("library", "filter"), CASES)
def test_any_size_gives_the_librarys_pixels(library, filter, channels):
    compare(library, filter, channels)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "width"), [("", 16), ("+sse2,+avx,+avx2", 32)])
def test_other_processors_give_the_same_pixels(tmp_path, features, width):
    """With no features, the portable code is used, as on Arm."""
    if features and not (
        platform.machine() == "x86_64" and "avx2" in Path("/proc/cpuinfo").read_text()
    ):
        pytest.skip("needs AVX2")
    source = f"""
        import sys
        sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
        from test_kernel_resizing import CASES, compare
        from ffcv_bridge.compiler.kernels.geometry.strips import VECTOR

        for case in CASES:
            compare(*case, 3)
        print(VECTOR)
    """
    processor = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}

    assert int(finish_script(start_script(tmp_path, source, **processor))) == width
