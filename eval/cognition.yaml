# reasoning-gym's cognition category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: cognition
    datasets:
      - dataset: color_cube_rotation
      - dataset: figlet_font
      - dataset: modulo_grid
      - dataset: needle_haystack
      - dataset: number_sequence
      - dataset: rectangle_count
      - dataset: rubiks_cube
