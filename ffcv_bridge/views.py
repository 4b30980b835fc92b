"""`Views`: several results from one decoded image."""

from typing import Any

from ffcv_bridge.errors import PipelineError


class Views:
    """A step that makes its field yield a tuple of batches, one for each view.

    Each view is a transform or a list of steps. It starts from the same image, which is decoded
    once, and has draws of its own, even if it is the same object as another. Steps that follow
    `Views` in the field's list are applied to each view.
    """

    def __init__(self, *views: Any) -> None:
        if not views:
            raise PipelineError("Views() is empty. Pass a transform or a list of steps for each.")
        self.views = views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self.views))})"
