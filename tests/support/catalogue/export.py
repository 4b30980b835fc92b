"""Saves albumentations' cases as plain data, for `translated.py`. Run it with a file name.

The cases are written for 2.0.8, and only that release can expand their arguments to settings.
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import albumentations as A

from support.catalogue import CATALOGUE, DRAW_CASES


def describe(transform):
    """Return its class's name and its settings, which include those of its children."""
    if isinstance(transform, A.BaseCompose):
        settings = {
            name: value for name, value in vars(transform).items() if name in ("n", "replace")
        }
        settings["transforms"] = list(map(describe, transform.transforms))
    else:
        settings = transform.get_transform_init_args()
    return type(transform).__name__, settings | {"p": transform.p}


if __name__ == "__main__":
    cases = [
        replace(case, build=describe(case.make()))
        for case in CATALOGUE
        if case.library == "albumentations"
    ]
    draws = [
        replace(case, transform=describe(case.transform), marks=())
        for case in DRAW_CASES
        if case.name.startswith("albumentations")
    ]
    Path(sys.argv[1]).write_bytes(pickle.dumps((cases, draws)))
