"""Lets a test depend on the installed release of a library, as `make test-oldest` needs."""

import importlib

import pytest
from packaging.version import Version


def is_older(module, release):
    return Version(importlib.import_module(module).__version__) < Version(release)


def needs(module, release, feature):
    """Return a mark that skips a test on releases that lack the feature."""
    return pytest.mark.skipif(
        is_older(module, release), reason=f"{module} has {feature} from release {release} on"
    )
