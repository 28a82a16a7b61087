# reasoning-gym's code category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: code
    datasets:
      - dataset: bf
      - dataset: codeio
