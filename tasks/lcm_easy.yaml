# The least common multiple of two numbers.
task:
  name: lcm
  label: lcm_easy  # names the run folder and the results
  params:
    min_value: 1
    max_value: 40  # much lower leaves too few questions to hold out 200
