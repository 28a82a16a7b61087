# The weekday a few days before or after a given one. A guess is right one time in seven.
task:
  name: calendar_arithmetic
  label: calendar_arithmetic_easy  # names the run folder and the results
  params:
    tasks: [weekday_offset]  # `fastgrpo tasks calendar_arithmetic` shows the other kinds
    offset_upper_bound: 7  # the most days to count
