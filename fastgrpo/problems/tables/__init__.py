"""The user's own data: `sources` finds and parses a table, and `rows` makes problems of it."""

from fastgrpo.problems.tables.sources import read_table as read_table
