# reasoning-gym's graphs category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: graphs
    datasets:
      - dataset: course_schedule
      - dataset: family_relationships
      - dataset: largest_island
      - dataset: path_star
      - dataset: quantum_lock
      - dataset: shortest_path
