"""Finds the samples that pick an option of a choice, by making the draws that a program would."""

from collections.abc import Sequence

import numpy as np

from ffcv_bridge.compiler.codegen.control_flow import draw_picks
from ffcv_bridge.compiler.ir.descriptions import Pick
from ffcv_bridge.compiler.kernels.vm.frame import FRAME
from ffcv_bridge.compiler.kernels.vm.machine import Program

# For each enclosing choice: the program that draws, the turn and the option.
Picks = Sequence[tuple[Program, int, int]]


def make_picks(picks: Sequence[Pick]) -> Picks:
    return [
        (Program([draw_picks(pick.choice, pick.salt)]), pick.turn, pick.option) for pick in picks
    ]


def find_picked(picks: Picks, keys: np.ndarray) -> np.ndarray:
    """Return, for each sample's key, whether that sample makes all the picks."""
    frames = np.zeros(len(keys), FRAME)
    is_picked = np.ones(len(keys), bool)
    frames["key"] = keys
    for program, turn, option in picks:
        program.run(frames)
        is_picked &= frames["picks"][:, turn] == option
    return is_picked
