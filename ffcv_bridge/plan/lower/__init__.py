"""The third pass: makes a task of each run of steps, and decides where each runs."""
