# reasoning-gym's algorithmic category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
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
