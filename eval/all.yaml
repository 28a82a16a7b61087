# Every reasoning-gym task, with its default params, on questions that are never trained on.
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
  - category: algorithmic
    datasets:
      - dataset: ab
      - dataset: base_conversion
      - dataset: binary_alternation
      - dataset: binary_matrix
      - dataset: caesar_cipher
      - dataset: count_primes
      - dataset: cryptarithm
      - dataset: game_of_life
      - dataset: game_of_life_halting
      - dataset: graph_color
      - dataset: group_anagrams
      - dataset: isomorphic_strings
      - dataset: jugs
      - dataset: letter_counting
      - dataset: letter_jumble
      - dataset: manipulate_matrix
      - dataset: number_filtering
      - dataset: number_sorting
      - dataset: palindrome_generation
      - dataset: palindrome_partitioning
      - dataset: pool_matrix
      - dataset: ransom_note
      - dataset: rotate_matrix
      - dataset: rotten_oranges
      - dataset: sentence_reordering
      - dataset: spell_backward
      - dataset: spiral_matrix
      - dataset: string_insertion
      - dataset: string_manipulation
      - {dataset: string_splitting, size: 30}  # it has few questions
      - {dataset: string_synthesis, size: 40}  # it has few questions
      - dataset: word_ladder
      - dataset: word_sequence_reversal
      - dataset: word_sorting
  - category: arc
    datasets:
      - dataset: arc_1d
      - dataset: arc_agi
      - dataset: rearc
  - category: arithmetic
    datasets:
      - dataset: basic_arithmetic
      - dataset: bitwise_arithmetic
      - dataset: calendar_arithmetic
      - dataset: chain_sum
      - dataset: count_bits
      - dataset: decimal_arithmetic
      - dataset: decimal_chain_sum
      - dataset: dice
      - dataset: fraction_simplification
      - dataset: gcd
      - dataset: gsm_symbolic
      - dataset: lcm
      - dataset: leg_counting
      - dataset: number_format
      - dataset: power_function
      - dataset: prime_factorization
      - dataset: products
      - dataset: time_intervals
  - category: code
    datasets:
      - dataset: bf
      - dataset: codeio
  - category: cognition
    datasets:
      - dataset: color_cube_rotation
      - dataset: figlet_font
      - dataset: modulo_grid
      - dataset: needle_haystack
      - dataset: number_sequence
      - dataset: rectangle_count
      - dataset: rubiks_cube
  - category: games
    datasets:
      - dataset: boxnet
      - dataset: countdown
      - dataset: emoji_mystery
      - {dataset: futoshiki, size: 20}  # slow to generate
      - dataset: kakurasu
      - {dataset: knight_swap, size: 20}  # slow to generate
      - dataset: mahjong_puzzle
      - dataset: maze
      - dataset: mini_sudoku
      - dataset: n_queens
      - {dataset: puzzle24, size: 20}  # slow to generate
      - dataset: rush_hour
      - {dataset: sokoban, size: 20}  # slow to generate
      - {dataset: sudoku, size: 20}  # slow to generate
      - dataset: survo
      - {dataset: tower_of_hanoi, size: 20}  # it has few questions
      - dataset: tsumego
  - category: geometry
    datasets:
      - dataset: advanced_geometry
      - dataset: simple_geometry
  - category: graphs
    datasets:
      - dataset: course_schedule
      - dataset: family_relationships
      - dataset: largest_island
      - dataset: path_star
      - dataset: quantum_lock
      - dataset: shortest_path
  - category: induction
    datasets:
      - dataset: acre
      - dataset: list_functions
  - category: logic
    datasets:
      - dataset: aiw
      - dataset: circuit_logic
      - dataset: knights_knaves
      - dataset: propositional_logic
      - dataset: self_reference
      - dataset: syllogism
      - {dataset: zebra_puzzles, size: 20}  # slow to generate
  - category: probability
    datasets:
      - {dataset: coin_flip, size: 40}  # it has few questions
