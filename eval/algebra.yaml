# reasoning-gym's algebra category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: algebra
    datasets:
      - dataset: complex_arithmetic
      - {dataset: intermediate_integration, size: 20}  # slow to generate
      - {dataset: polynomial_equations, size: 20}  # slow to generate
      - dataset: polynomial_multiplication
      - dataset: simple_equations
      - dataset: simple_integration
