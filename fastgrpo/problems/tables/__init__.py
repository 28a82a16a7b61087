"""The user's own data: `sources` finds and parses a table, and `rows` makes problems of it."""
