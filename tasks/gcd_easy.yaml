# The greatest common divisor of two numbers. It is often 1: compare results with the commonest answer's rate.
task:
  name: gcd
  label: gcd_easy  # names the run folder and the results
  params:
    min_value: 2
    max_value: 60  # the default is 1000
