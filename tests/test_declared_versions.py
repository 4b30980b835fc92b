"""The constraints files agree with the versions that pyproject.toml declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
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
