"""From a completion to its rewards."""
