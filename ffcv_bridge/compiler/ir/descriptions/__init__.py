"""Descriptions: what transforms do, as plain data that all libraries share.

A *reading* is the tuple of descriptions that one transform amounts to. Pixel values are on the
image's own scale: 0 to 255 for uint8, 0 to 1 for floats. A tuple of pixel values has either one
entry or one per channel.
"""

# ruff: noqa: F403
from ffcv_bridge.compiler.ir.descriptions.base import *
from ffcv_bridge.compiler.ir.descriptions.colours import *
from ffcv_bridge.compiler.ir.descriptions.distortions import *
from ffcv_bridge.compiler.ir.descriptions.filters import *
from ffcv_bridge.compiler.ir.descriptions.geometry import *
