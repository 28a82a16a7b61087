# reasoning-gym's induction category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: induction
    datasets:
      - dataset: acre
      - dataset: list_functions
