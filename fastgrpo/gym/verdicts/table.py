"""The rule for each task."""

from fastgrpo.gym.verdicts import algebra, logic, plans, puzzles, quantities, spelling, texts
from fastgrpo.gym.verdicts.texts import Rule, same

_SHARED: dict[Rule, str] = {
    same(spelling.number): """
        aiw basic_arithmetic binary_alternation chain_sum circuit_logic count_bits count_primes
        decimal_chain_sum gcd largest_island lcm leg_counting letter_counting maze number_sequence products
        rectangle_count rotten_oranges self_reference
    """,
    same(texts.label): """
        acre color_cube_rotation course_schedule family_relationships game_of_life_halting isomorphic_strings
        mahjong_puzzle needle_haystack ransom_note syllogism zebra_puzzles
    """,
    same(texts.numbers): """
        arc_1d list_functions number_filtering number_sorting path_star spiral_matrix string_splitting
        string_synthesis
    """,
    same(spelling.grid): """
        arc_agi binary_matrix game_of_life manipulate_matrix mini_sudoku rearc rotate_matrix sudoku
    """,
    same(texts.caseless_text): "caesar_cipher letter_jumble sentence_reordering spell_backward",
    same(texts.exact_text): "bf emoji_mystery string_insertion string_manipulation",
    same(spelling.items): "ab word_sequence_reversal word_sorting",
    same(spelling.fraction): "dice fraction_simplification",
    algebra.antiderivative: "intermediate_integration simple_integration",
}

RULES: dict[str, Rule] = {task: rule for rule, tasks in _SHARED.items() for task in tasks.split()} | {
    "advanced_geometry": quantities.advanced_geometry,
    "base_conversion": quantities.base_conversion,
    "bitwise_arithmetic": same(quantities.integer_literal),
    "boxnet": plans.boxnet,
    "calendar_arithmetic": texts.label_or_number,
    "codeio": texts.codeio,
    "coin_flip": quantities.coin_flip,
    "complex_arithmetic": same(quantities.complex_number),
    "countdown": algebra.countdown,
    "cryptarithm": puzzles.cryptarithm,
    "decimal_arithmetic": quantities.decimal_arithmetic,
    "figlet_font": same(texts.letters),
    "futoshiki": texts.futoshiki,
    "graph_color": puzzles.graph_color,
    "group_anagrams": same(texts.groups),
    "gsm_symbolic": same(quantities.amount),
    "jugs": plans.jugs,
    "kakurasu": puzzles.kakurasu,
    "knight_swap": plans.knight_swap,
    "knights_knaves": same(texts.roles),
    "modulo_grid": same(texts.picture),
    "n_queens": puzzles.n_queens,
    "number_format": quantities.number_format,
    "palindrome_generation": puzzles.palindrome,
    "palindrome_partitioning": same(texts.partitions),
    "polynomial_equations": algebra.polynomial_roots,
    "polynomial_multiplication": algebra.expanded_polynomial,
    "pool_matrix": quantities.pool_matrix,
    "power_function": quantities.power_function,
    "prime_factorization": same(quantities.prime_factors),
    "propositional_logic": logic.conclusion,
    "puzzle24": algebra.puzzle24,
    "quantum_lock": plans.quantum_lock,
    "rubiks_cube": plans.rubiks_cube,
    "rush_hour": plans.rush_hour,
    "shortest_path": plans.shortest_path,
    "simple_equations": quantities.simple_equations,
    "simple_geometry": same(quantities.degrees),
    "sokoban": plans.sokoban,
    "survo": puzzles.survo,
    "time_intervals": quantities.time_intervals,
    "tower_of_hanoi": plans.tower_of_hanoi,
    "tsumego": puzzles.tsumego,
    "word_ladder": puzzles.word_ladder,
}
