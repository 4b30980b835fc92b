"""How the libraries draw a new order for an image's channels."""

from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir import expressions as e
from ffcv_bridge.ir.spec import InputSpec


def shuffle_channels(given: InputSpec) -> d.Reading:
    """Put the channels in a random order: each is drawn from those that are left."""
    if given.channels == 1:
        return ()
    first, among_rest = e.integer(0, 2), e.integer(0, 1)
    second = e.where(among_rest < first, among_rest, among_rest + 1)
    return (d.PickChannels(first, second, 3 - first - second),)
