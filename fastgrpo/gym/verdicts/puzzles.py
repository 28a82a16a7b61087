"""Rules for puzzles that may have several solutions: lists of moves, and arrangements that meet constraints.

Every move must be legal and the last must leave the puzzle solved. The library skips what it cannot read or
do, so it takes prose for moves. A plan must be shortest only where the question says so.
"""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain

from reasoning_gym.algorithmic.jugs import verify_solution as replay_jugs
from reasoning_gym.cognition.rubiks_cube import Cube
from reasoning_gym.games.boxnet import action_from_response as replay_boxnet

from fastgrpo.gym.verdicts import Problem
from fastgrpo.gym.verdicts.spelling import grid, items, list_of, literal, number, unquoted, whole

# Two scorers give this to legal moves that solve nothing, and more to a solution of any sensible length.
_UNSOLVED_SCORE = 0.05
_COMMA_OR_ARROW = ",|->|→"
_DIRECTIONS = {"U": -1j, "D": 1j, "L": -1 + 0j, "R": 1 + 0j}  # a square is column + row * 1j


def boxnet(answer: str, problem: Problem) -> bool:
    state = problem.metadata["initial_state"]
    square = r"\[\d+\.5, ?\d+\.5\]"
    for step in list_of(dict, literal(answer)):
        for agent, action in step.items():
            whole(f"Agent{square}", agent)
            box, place = whole(rf"move\((\w+), ?(\w+|square{square})\)", str(action)).groups()
            try:
                before, state = state, replay_boxnet(state, [{agent: f"move({box}, {place})"}])
            except KeyError:  # off the grid
                return False
            if state == before or not box.startswith("box_"):
                return False
    return not any(thing.startswith("box_") for thing in chain.from_iterable(state.values()))


def _moves(answer: str, separator: str) -> list[str]:
    """Read a JSON list of moves, or the moves without its brackets and quotes."""
    return list_of(str, literal(answer)) if answer.startswith("[") else re.split(separator, answer)


def jugs(answer: str, problem: Problem) -> bool:
    puzzle = problem.metadata["puzzle"]
    jug = f"[A-{chr(ord('A') + len(puzzle['jug_capacities']) - 1)}]"
    moves = []
    for move in _moves(answer, "[,\n]"):
        move = re.sub(" ?(->|→) ?", "->", move.strip().upper())
        verb, place = whole(f"(FILL|EMPTY) {jug}|POUR ({jug})->(?!\\2){jug}", move)[0].split()
        moves.append(f"{verb.lower()} {place}")
    _, states = replay_jugs(puzzle, moves)
    return puzzle["target"] in states[-1]


def knight_swap(answer: str, problem: Problem) -> bool:
    if not problem.metadata["is_possible"]:
        return unquoted(answer).lower() == "no"
    moves = [move.replace(" ", "").upper().replace("W,", "w,", 1) for move in _moves(answer, "\n")]
    return problem.library_score(json.dumps(moves)) > _UNSOLVED_SCORE


def quantum_lock(answer: str, problem: Problem) -> bool:
    presses = whole("[A-C]+", "".join(items(answer.upper(), _COMMA_OR_ARROW)))[0]
    return problem.library_score(presses) == 1


def rubiks_cube(answer: str, problem: Problem) -> bool:
    moves = [whole(r"([1-9]?)([UDLRFB]w?'?|[MESXYZxyz]'?)(2'?)?", move).groups("") for move in items(answer)]
    cube = Cube(problem.metadata["cube_size"])
    cube.rotate(problem.metadata["scramble_moves"])
    for layer, turn, twice in moves:
        is_bad_slice = turn[0] in "MES" and (layer or cube.size % 2 == 0)
        if int(layer or 1) > cube.size or is_bad_slice:
            return False
        cube.rotate(" ".join([layer + turn[0].upper() + turn[1:]] * (2 if twice else 1)))
    return cube.is_done()


def _board(rows: Sequence[Sequence[str]]) -> dict[complex, str]:
    return {complex(x, y): mark for y, row in enumerate(rows) for x, mark in enumerate(row)}


def _squares(board: dict[complex, str], marks: str) -> set[complex]:
    return {square for square, mark in board.items() if mark in marks}


def rush_hour(answer: str, problem: Problem) -> bool:
    board = _board(problem.entry["question"].split()[-6:])  # the metadata may name the cars differently
    cars = {name: _squares(board, name) for name in set(board.values()) if name.isupper()}
    free = _squares(board, ".")
    for move in items(unquoted(answer).upper()):
        name, sign, distance = whole(r"([A-Z])([-+])([1-5])", move).groups()
        if name not in cars:
            return False
        is_horizontal = len({square.imag for square in cars[name]}) == 1
        step = int(sign + "1") * (1 if is_horizontal else 1j)
        for _ in range(int(distance)):
            moved = {square + step for square in cars[name]}
            if not moved <= free | cars[name]:
                return False
            free = (free | cars[name]) - moved
            cars[name] = moved
    return any(square.real == 5 for square in cars["A"])


def path(text: str) -> list[Fraction]:
    return [number(node) for node in items(text, _COMMA_OR_ARROW)]


def shortest_path(answer: str, problem: Problem) -> bool:
    return problem.library_score(" ".join(items(answer.lower(), _COMMA_OR_ARROW))) == 1


def sokoban(answer: str, problem: Problem) -> bool:
    board = _board(problem.metadata["gamestr"].replace(" ", "").split())
    [player] = _squares(board, "*%")
    boxes = _squares(board, "@$")
    floor = _squares(board, "*%@$X-")
    for move in whole("[UDLR]+", "".join(items(answer.upper(), _COMMA_OR_ARROW)))[0]:
        player += _DIRECTIONS[move]
        if player in boxes:
            if player + _DIRECTIONS[move] not in floor - boxes:
                return False
            boxes ^= {player, player + _DIRECTIONS[move]}
        elif player not in floor:
            return False
    return boxes <= _squares(board, "X%$")


def tower_of_hanoi(answer: str, problem: Problem) -> bool:
    lines = [" ".join(line.lower().split()) for line in re.split("[,;\n]", answer) if line.strip()]
    moves = [whole(r"move disk (\d+) from peg (\d+) to peg (?!\2\b)(\d+)\.?", line).groups() for line in lines]
    text = "\n".join("Move disk {} from Peg {} to Peg {}".format(*move) for move in moves)
    return problem.library_score(text) > _UNSOLVED_SCORE


def cryptarithm(answer: str, problem: Problem) -> bool:
    pairs = items(re.sub(r"""["']?([A-Z])["']? ?[=:] ?""", r"\1=", unquoted(answer).upper()))
    assigned = {whole("([A-Z])=[0-9]", pair)[1] for pair in pairs}
    return len(assigned) == len(pairs) and problem.library_score(",".join(pairs)) == 1


def graph_color(answer: str, problem: Problem) -> bool:
    colors = literal(answer)
    puzzle = problem.metadata["puzzle"]
    return (
        isinstance(colors, dict)
        and colors.keys() == {str(vertex) for vertex in puzzle["vertices"]}
        and all(type(color) is int and color in puzzle["color_options"] for color in colors.values())
        and all(colors[str(one)] != colors[str(other)] for one, other in puzzle["edges"])
    )


def kakurasu(answer: str, problem: Problem) -> bool:
    rows = grid(answer)
    if not set(chain.from_iterable(rows)) <= {"0", "1"}:
        return False
    return problem.library_score("\n".join(" ".join(row) for row in rows)) == 1


def n_queens(answer: str, problem: Problem) -> bool:
    return grid(answer.upper()) in [grid(board) for board in problem.metadata["valid_answers"]]


def palindrome(answer: str, problem: Problem) -> bool:
    word = unquoted(answer).lower()
    return word == word[::-1] and sorted(word) == sorted(problem.metadata["letters"])


def survo(answer: str, problem: Problem) -> bool:
    rows = [list(map(int, row)) for row in grid(answer)]
    cells: list[tuple[int, int]] = []
    for row, clues in zip(rows, problem.metadata["puzzle"], strict=True):
        cells += zip(row, clues, strict=True)
    return (
        all(given == clue for given, clue in cells if clue)
        and sorted(given for given, clue in cells if not clue) == sorted(problem.metadata["candidate_numbers"])
        and all(sum(line[:-1]) == line[-1] for line in [*rows, *zip(*rows, strict=True)])
    )


def tsumego(answer: str, problem: Problem) -> bool:
    """Accept the reference, or a move that captures the most."""
    move = "".join(whole("([A-Z]) ?([0-9]{1,2})", answer.upper()).groups())
    taken = captures(problem.metadata["board"])
    return move == problem.reference or 0 < taken.get(move, 0) == max(taken.values())


def captures(rows: list[list[str]]) -> dict[str, int]:
    """Return how many stones Black captures with each move, such as `C4`."""
    board = _board(rows)
    return {f"{chr(ord('A') + int(move.real))}{len(rows) - int(move.imag)}": _captured(board, move) for move in board}


def _captured(board: dict[complex, str], move: complex) -> int:
    def around(points: set[complex], stone: str) -> set[complex]:
        neighbors = {point + step for point in points for step in (1, -1, 1j, -1j)}
        return {point for point in neighbors if board.get(point) == stone}

    taken: set[complex] = set()
    for white in around({move}, "O"):
        group = {white}
        while more := around(group, "O") - group:
            group |= more
        if around(group, ".") == {move}:
            taken |= group
    return len(taken)


def word_ladder(answer: str, problem: Problem) -> bool:
    words = [whole("[A-Z]+", word)[0] for word in items(answer.upper(), _COMMA_OR_ARROW)]
    return problem.library_score(",".join(words)) == 1
