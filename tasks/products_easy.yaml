# The product of two numbers: "23 * 41".
task:
  name: products
  label: products_easy  # names the run folder and the results
  params:
    min_terms: 2
    max_terms: 2
    min_digits: 1
    max_digits: 2  # 3 needs a model that works step by step
