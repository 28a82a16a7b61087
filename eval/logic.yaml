# reasoning-gym's logic category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
  - category: logic
    datasets:
      - dataset: aiw
      - dataset: circuit_logic
      - dataset: knights_knaves
      - dataset: propositional_logic
      - dataset: self_reference
      - dataset: syllogism
      - {dataset: zebra_puzzles, size: 20}  # slow to generate
