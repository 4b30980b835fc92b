"""Tasks: the work that each step of a plan runs on a batch."""
