"""Code that calls reasoning-gym. It runs in the worker processes only."""
