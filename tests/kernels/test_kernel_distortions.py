"""What the catalogue cannot show about warps that are not affine.

At a fixed quantile, a perspective's corners form a rectangle, and an elastic field is constant.
"""

import random
from dataclasses import replace
from types import SimpleNamespace

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image
from scipy import special
from support.catalogue.cases import BILINEAR, NEAREST
from support.parity import list_images, make_check
from support.releases import COMPILED_DISTORTIONS, COMPILED_WARPS

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import Launch, allocate_bytes
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.kernels.geometry import elastic
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.draws import probit
from ffcv_bridge.compiler.kernels.vm.frame import set_sources

pytestmark = pytest.mark.slow

NOISE = list_images("array", 3)[3]


def draw_in_turn(values):
    """Return a replacement for a function that makes a draw. Its draws give `values`, in turn."""
    remaining = iter(np.ravel(values).tolist())
    return lambda *_: e.uniform(value := next(remaining), value)


@COMPILED_WARPS
@pytest.mark.parametrize("keep_size", [True, False])
@pytest.mark.parametrize("fit_output", [True, False])
def test_albumentations_perspective_with_independent_corners(monkeypatch, keep_size, fit_output):
    normals = np.random.default_rng(1).normal(size=(4, 2))
    transform = A.Perspective((0.15, 0.15), keep_size, fit_output, p=1)
    generator = SimpleNamespace(normal=lambda mean, scale, size: normals * scale)
    transform.set_random_state(generator, random.Random(0))
    monkeypatch.setattr(e, "stepped_normal", draw_in_turn(normals))
    program = make_check(transform, "array").executable

    for image in (NOISE, NOISE[:2, :3].copy()):  # The corners of a tiny image are moved apart.
        actual, expected = program.apply(image).permute(1, 2, 0), transform(image=image)["image"]
        np.testing.assert_allclose(actual, expected, atol=1)


@COMPILED_WARPS
def test_a_fitted_perspective_that_rounds_to_nothing_keeps_the_size(monkeypatch):
    normals, image = np.random.default_rng(2).normal(size=(4, 2)), NOISE[:1, :5].copy()
    transform = A.Perspective((0.3, 0.3), keep_size=False, fit_output=True, p=1)
    generator = SimpleNamespace(normal=lambda mean, scale, size: normals * scale)
    transform.set_random_state(generator, random.Random(0))
    monkeypatch.setattr(e, "stepped_normal", draw_in_turn(normals))

    actual = make_check(transform, "array").executable.apply(image).permute(1, 2, 0)
    np.testing.assert_array_equal(actual, transform(image=image)["image"])
    assert transform.params["max_height"] == 0


@pytest.mark.parametrize("form", ["pil", "uint8"])
@pytest.mark.parametrize("mode", [NEAREST, BILINEAR])
def test_torchvisions_perspective_with_independent_corners(monkeypatch, form, mode):
    starts, ends = [[0, 0], [52, 0], [52, 36], [0, 36]], [[3, 8], [41, 1], [50, 29], [11, 35]]
    monkeypatch.setattr(e, "integer", draw_in_turn(ends))
    program = make_check(T.RandomPerspective(p=1, interpolation=mode), form).executable

    given = Image.fromarray(NOISE) if form == "pil" else torch.tensor(NOISE).permute(2, 0, 1)
    expected = T.functional.perspective(given, starts, ends, mode, fill=[0, 0, 0])
    expected = T.functional.pil_to_tensor(expected) if form == "pil" else expected
    np.testing.assert_allclose(program.apply(NOISE), expected, atol=int(mode == BILINEAR))


def make_ramps(height, width):
    """A float image whose first two channels hold each pixel's x and y."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    return np.dstack([x, y, x])


def draw_maps(transform, form, size, count):
    """Return the kernel's source positions for keys 0 to `count` - 1, clipped to the image."""
    (distortion,) = make_check(transform, form).described.reading
    distortion = replace(
        distortion, sampling=d.Sampling("bilinear", "soft", d.Border("edge"), "torch")
    )
    program = ProgramBuilder.start(PixelFormat(3, torch.float32)).add((distortion,)).finish()
    launch, ramps = Launch(program, np.arange(count, dtype=np.uint64)), make_ramps(*size)
    set_sources(launch.frames, ramps.ctypes.data, *size, 3, 4)
    (maps,) = launch.allocate(allocate_bytes)
    program.program.run(launch.frames)
    return maps[..., :2]


def draw_maps_in_library(transform, size, count):
    if isinstance(transform, T.ElasticTransform):
        torch.manual_seed(0)
        fields = [
            transform.get_params(transform.alpha, transform.sigma, [*size]) for _ in range(count)
        ]
        maps = torch.cat(fields).numpy() * size[::-1] / 2 + make_ramps(*size)[..., :2]
    else:
        transform.set_random_state(np.random.default_rng(0), random.Random(0))
        drawn = [transform.get_params_dependent_on_data({"shape": size}, {}) for _ in range(count)]
        maps = np.stack([np.dstack([draw["map_x"], draw["map_y"]]) for draw in drawn])
    return maps.clip(0, np.subtract(size[::-1], 1))


FIELDS = {
    "wider than the image": A.ElasticTransform(9, 20, p=1),
    "blocks": A.ElasticTransform(9, 7, p=1),
    "uniform": A.ElasticTransform(9, 17, noise_distribution="uniform", p=1),
    "approximate": A.ElasticTransform(9, approximate=True, same_dxdy=True, p=1),
    "torchvision": T.ElasticTransform([30.0, 12.0], 6.0),
}


@pytest.mark.parametrize("transform", FIELDS.values(), ids=FIELDS)
@COMPILED_DISTORTIONS
def test_elastic_fields_have_the_librarys_moments(transform):
    """Compares x and y at the corners, the edges and the middle, and every pair's difference."""
    is_slow = isinstance(transform, T.ElasticTransform)
    size, count = (26, 29), 300 if is_slow else 1000

    def list_moments(maps):
        shifts = (maps - make_ramps(*size)[..., :2])[:, [0, 1, 12, 25]][:, :, [0, 13, 14, 27, 28]]
        shifts = shifts.reshape(len(maps), -1).astype(float)
        first, second = np.triu_indices(shifts.shape[1], 1)
        return np.hstack([shifts, shifts**2, abs(shifts[:, first] - shifts[:, second])])

    ours = list_moments(draw_maps(transform, "pil" if is_slow else "array", size, 2000))
    theirs = list_moments(draw_maps_in_library(transform, size, count))

    error = np.sqrt(ours.var(axis=0) / len(ours) + theirs.var(axis=0) / len(theirs))
    assert (abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 5 * error + 1e-5).all()


@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
@COMPILED_DISTORTIONS
def test_blocks_cost_an_elastic_field_no_variance(monkeypatch, noise):
    """The blocks are enlarged, so that few fields show the loss. Uncorrected, it would be 3.7%."""
    monkeypatch.setattr(elastic, "_BLOCKS_PER_SIGMA", 1)
    transform, size = A.ElasticTransform(9, 4, noise_distribution=noise, p=1), (160, 160)

    ours, theirs = (
        (maps - make_ramps(*size)[..., :2])[:, 16:-16, 16:-16].std()
        for maps in (
            draw_maps(transform, "array", size, 200),
            draw_maps_in_library(transform, size, 200),
        )
    )

    assert ours / theirs == pytest.approx(1, abs=0.015)


@COMPILED_WARPS
def test_an_elastic_field_moves_pixels_as_in_the_library():
    transform = A.ElasticTransform(300, 4, border_mode=cv2.BORDER_REPLICATE, p=1)
    (distortion,) = make_check(transform, "array").described.reading
    program = ProgramBuilder.start(PixelFormat(3)).add((distortion,)).finish()

    for key, positions in enumerate(draw_maps(transform, "array", NOISE.shape[:2], 3)):
        expected = transform.apply(NOISE, positions[..., 0], positions[..., 1])
        np.testing.assert_allclose(program.apply(NOISE, key), expected, atol=1)


def test_probit_inverts_the_normal_distribution():
    quantiles = [2.0**-53, 1e-9, 0.001, 0.3, 0.5, 0.500001, 0.9, 1 - 2.0**-53]

    np.testing.assert_allclose(list(map(probit, quantiles)), special.ndtri(quantiles), atol=1e-9)


EDGE = {"border_mode": cv2.BORDER_REFLECT_101, "p": 1}


@pytest.mark.parametrize(
    "transform",
    [
        A.ElasticTransform(500, 1, **EDGE),
        A.ElasticTransform(9000, 60, **EDGE),
        A.GridDistortion(7, 1, **EDGE),
        A.OpticalDistortion(5000, **EDGE),
        A.Perspective((0, 9), **EDGE),
    ],
)
@pytest.mark.parametrize(("channels", "is_mask"), [(3, False), (1, True), (5, True)])
@COMPILED_DISTORTIONS
def test_a_flat_image_of_any_size_stays_flat(transform, channels, is_mask):
    program = make_check(transform, "array", channels, is_mask).executable

    for key, size in enumerate([(1, 1), (1, 9), (9, 1), (2, 2), (3, 8), (33, 7), (5, 130)]):
        result = program.apply(np.full((*size, channels), 201, np.uint8), key)
        assert result.shape == (channels, *size)
        assert (result == 201).all()


def test_variables_that_would_be_overwritten_are_declined():
    inner = d.Let((1,), (d.Flip(False),))

    with pytest.raises(d.Declined, match="its variables and parameters"):
        ProgramBuilder.start(PixelFormat(3)).add((d.Let((2,), (inner,)),))
