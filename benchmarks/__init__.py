"""Speed and memory, as ratios from one interleaved run. docs/performance.md has the method."""

import os

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Or importing it goes online.
