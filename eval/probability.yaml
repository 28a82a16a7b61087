# reasoning-gym's probability category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: probability
    datasets:
      - {dataset: coin_flip, size: 40}  # it has few questions
