# Sums and differences: "12 + 7 - 3 =". To make a task of your own, copy this file and pass it to --task.
recipe: {cpu: cpu-sums}  # taken without --config. It suits sums alone, so leave this line out for another task
task:
  name: chain_sum
  # With no params here, a CPU takes the recipe's, and a GPU the first sums that its model finds hard.
  # params: {min_terms: 2, max_terms: 4, min_digits: 1, max_digits: 3, allow_negation: false}
