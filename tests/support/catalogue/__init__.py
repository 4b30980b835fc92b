"""Every compiled transform, with settings that reach each path of its kernels."""

from support.catalogue.cases import CATALOGUE, DRAW_CASES, TIES
from support.releases import IS_ALBUMENTATIONSX

if IS_ALBUMENTATIONSX:  # It rejects the arguments of many cases.
    from support.catalogue import translated  # noqa: F401
else:
    from support.catalogue import colours, distortions, draws, filters, geometry, policies  # noqa: F401

__all__ = ["CATALOGUE", "DRAW_CASES", "TIES"]
