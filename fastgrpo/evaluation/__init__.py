"""Held-out evaluation: the harness, its statistics and its report."""
