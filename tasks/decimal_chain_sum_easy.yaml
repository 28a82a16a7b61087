# Sums and differences with one decimal place: "3.4 + 8.1".
task:
  name: decimal_chain_sum
  label: decimal_chain_sum_easy  # names the run folder and the results
  params:
    min_terms: 2
    max_terms: 2  # more terms are harder
    min_digits: 1
    max_digits: 1  # before the point
    min_decimal_places: 1
    max_decimal_places: 1
