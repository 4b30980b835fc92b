"""Expressions and descriptions print as text that keeps their meaning."""

import pytest

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.compiler.ir.printing import format_description, format_values

SHARED = e.uniform(0, 1)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([(HEIGHT + 1) * 2 - (WIDTH - 3)], "(height + 1) * 2 - (width - 3)"),
        ([HEIGHT / (WIDTH * 0.5) < 2], "height / (width * 0.5) < 2"),
        ([(HEIGHT < 1) + (WIDTH < 1)], "(height < 1) + (width < 1)"),
        ([e.uniform(0, 1), e.uniform(0, 1)], "uniform(0, 1), uniform(0, 1)"),
        ([SHARED, e.floor(SHARED)], "t0, floor(t0) where t0 = uniform(0, 1)"),
    ],
)
def test_expressions_print_with_their_parentheses_and_their_shared_draws(values, text):
    assert format_values(values) == text


def test_descriptions_leave_out_defaults_and_have_their_own_draws():
    choice = d.Choice.gate(0.25, [d.Scale(SHARED), d.Scale(SHARED, SHARED)])

    assert format_description(choice) == (
        "Choice(options=[[Scale(gain=uniform(0, 1)), "
        "Scale(gain=t0, offset=t0) where t0 = uniform(0, 1)], []], weights=[0.25, 0.75])"
    )


def test_an_expression_that_is_reused_at_every_level_prints_in_linear_space():
    value = HEIGHT
    for _ in range(40):
        value = value + value

    assert len(format_values([value])) < 1000
