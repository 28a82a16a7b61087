# Solve a linear equation in one unknown: "3*x + 4 = 19".
task:
  name: simple_equations
  label: simple_equations_easy  # names the run folder and the results
  params:
    min_terms: 2
    max_terms: 2  # more terms are harder
    min_value: 1
    max_value: 10  # bounds the coefficients and the solution
