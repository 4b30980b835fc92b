"""`Views`: produces several augmented versions of one decoded image."""

from typing import Any

from ffcv_bridge.errors import PipelineError


class Views:
    """A step that makes its field yield a tuple of batches, one for each view.

    Each view is a transform or a list of steps. It starts from the same image, which is decoded
    once, and has its own random draws, even if the same object is passed twice. Steps that follow
    `Views` in the field's list are applied to each view.
    """

    def __init__(self, *views: Any) -> None:
        if not views:
            remedy = "Pass a transform or a list of steps for each view."
            raise PipelineError("Views() is empty.", remedy=remedy)
        self.views = views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self.views))})"
