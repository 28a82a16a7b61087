# Short expressions in which precedence matters: "7 + 3 * 2".
task:
  name: basic_arithmetic
  label: basic_arithmetic_easy  # names the run folder and the results
  params:
    min_terms: 2
    max_terms: 3  # more terms are harder
    min_digits: 1
    max_digits: 1
    operators: ["+", "-", "*"]  # "/" is the fourth
    allow_parentheses: false
    allow_negation: false
