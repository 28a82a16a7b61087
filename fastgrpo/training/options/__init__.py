"""Options that are off by default. Each wraps a part of the plain run from outside, and `assembly` joins them."""
