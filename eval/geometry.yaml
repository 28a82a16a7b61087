# reasoning-gym's geometry category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: geometry
    datasets:
      - dataset: advanced_geometry
      - dataset: simple_geometry
