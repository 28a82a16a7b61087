# reasoning-gym's arc category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: arc
    datasets:
      - dataset: arc_1d
      - dataset: arc_agi
      - dataset: rearc
