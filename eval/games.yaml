# reasoning-gym's games category, with its default params, on questions that are never trained on.
held_out: true
default_size: 50
categories:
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
