"""Speed and memory benchmarks, as ratios from one interleaved run. See docs/performance.md."""

import os

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Otherwise its import checks online.
