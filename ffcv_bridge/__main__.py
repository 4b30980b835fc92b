"""`python -m ffcv_bridge`, for where the command is not on the path."""

import sys

from ffcv_bridge.cli import main

sys.exit(main())
