"""The declared versions: the constraints files agree with them, and their quirks are handled."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.loading import load_only
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import Joint, PipelineError

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [
    Requirement(text)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for text in group
]
OPENCV = {"opencv-python", "opencv-python-headless"}  # FFCV and albumentations require these.


def list_versions(requirements, operator):
    return {
        each.name: Version(clause.version)
        for each in requirements
        for clause in each.specifier
        if clause.operator == operator
    }


def read_pins(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return list_versions([Requirement(line) for line in lines if line], "==")


def test_the_oldest_constraints_are_the_declared_lower_bounds():
    pins = read_pins("constraints-oldest.txt")

    assert {name: pins[name] for name in pins.keys() - OPENCV} == list_versions(DECLARED, ">=")


def test_the_development_constraints_are_within_the_declared_bounds():
    pins = read_pins("constraints.txt")

    assert not [it for it in DECLARED if it.name in pins and pins[it.name] not in it.specifier]


@pytest.mark.slow
def test_the_jpeg_decoder_imports_after_torchvision_has_loaded_its_own_libjpeg():
    code = "import torchvision, ffcv_bridge.compiler.kernels.jpeg._jpeg"

    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(), lambda *sample: sample])
def test_keypoints_with_a_torchvision_that_lacks_them_get_a_remedy(data, monkeypatch, transform):
    monkeypatch.delattr(tv_tensors, "KeyPoints", raising=False)
    joint = Joint(transform)

    with pytest.raises(PipelineError, match=r"keypoints need torchvision 0\.23"):
        load_only(data.scenes, {"image": [joint.image], "keypoints": [joint.keypoints]})
