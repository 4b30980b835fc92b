"""Every compiled transform, with settings that reach each path of its kernels."""

from support.catalogue import colours, draws, filters, geometry, policies  # noqa: F401
from support.catalogue.cases import CATALOGUE, DRAW_CASES, TIES

__all__ = ["CATALOGUE", "DRAW_CASES", "TIES"]
