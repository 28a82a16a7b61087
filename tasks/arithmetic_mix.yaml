# Three kinds of arithmetic in one run. Each has its own metrics and its own held-out problems.
task:
  name: arithmetic_mix
  mix:
    - name: chain_sum
      weight: 2  # half of the prompts; the others have a weight of 1
      params: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
    - name: products
      params: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
    - name: lcm
      params: {min_value: 1, max_value: 40}
