# reasoning-gym's arithmetic category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: arithmetic
    datasets:
      - dataset: basic_arithmetic
      - dataset: bitwise_arithmetic
      - dataset: calendar_arithmetic
      - dataset: chain_sum
      - dataset: count_bits
      - dataset: decimal_arithmetic
      - dataset: decimal_chain_sum
      - dataset: dice
      - dataset: fraction_simplification
      - dataset: gcd
      - dataset: gsm_symbolic
      - dataset: lcm
      - dataset: leg_counting
      - dataset: number_format
      - dataset: power_function
      - dataset: prime_factorization
      - dataset: products
      - dataset: time_intervals
