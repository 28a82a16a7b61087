"""The commands beside train, eval and export. `cli` parses their flags and prints their results."""
