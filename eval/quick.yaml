# A first look: one task from each category, on questions that are never trained on.
# To make a suite of your own, copy this file and pass it to --suite. An entry may also give size, seed and params.
held_out: true
default_size: 20
categories:
  - category: algebra
    datasets:
      - dataset: simple_equations
  - category: algorithmic
    datasets:
      - dataset: spell_backward
  - category: arc
    datasets:
      - dataset: arc_1d
  - category: arithmetic
    datasets:
      - dataset: chain_sum
  - category: code
    datasets:
      - dataset: bf
  - category: cognition
    datasets:
      - dataset: color_cube_rotation
  - category: games
    datasets:
      - dataset: mini_sudoku
  - category: geometry
    datasets:
      - dataset: simple_geometry
  - category: graphs
    datasets:
      - dataset: family_relationships
  - category: induction
    datasets:
      - dataset: list_functions
  - category: logic
    datasets:
      - dataset: syllogism
  - category: probability
    datasets:
      - dataset: coin_flip
