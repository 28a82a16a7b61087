"""A right answer to any item, solved here for the five tasks that have no reference."""

import itertools
import json
import pickle
from collections import deque

import sympy
from reasoning_gym.logic.propositional_logic import Expression


def metadata(item):
    return pickle.loads(item.entry)["metadata"]


def solution(item):
    if item.task == "intermediate_integration" and "Integral" in item.answer:  # the library left it unsolved
        return f"{sympy.sympify(item.answer.removesuffix(' + C')).doit()} + C"
    return item.answer if item.answer is not None else SOLVERS[item.task](item)


def boxnet(item):
    state = {
        tuple(map(float, square.split("_"))): list(things) for square, things in metadata(item)["initial_state"].items()
    }
    boxes = [(square, thing) for square, things in state.items() for thing in things if "box" in thing]
    plan = []
    for (x, y), box in boxes:
        target = box.replace("box", "target")
        goal = next(square for square, things in state.items() if target in things)
        state[goal].remove(target)
        while (x, y) != goal:
            agent = f"Agent[{x}, {y}]"
            x, y = (x + _sign(goal[0] - x), y) if x != goal[0] else (x, y + _sign(goal[1] - y))
            plan.append({agent: f"move({box}, square[{x}, {y}])"})
        plan.append({f"Agent[{x}, {y}]": f"move({box}, {target})"})
    return json.dumps(plan)


def _sign(value):
    return 1 if value > 0 else -1


def graph_color(item):
    return json.dumps(metadata(item)["possible_answer"])


def propositional_logic(item):
    """A premise, weakened by the first literal that does not make it always true."""
    facts = metadata(item)
    for premise, name, sign in itertools.product(facts["premises"], facts["variables"], ("", "¬")):
        formula = f"({sign}{name} → {premise})"
        if not _is_tautology(formula):
            return formula
    return None  # every premise is always true, so nothing follows


def _is_tautology(formula):
    names = sorted(filter(str.isupper, set(formula)))
    rows = itertools.product((False, True), repeat=len(names))
    return all(Expression.from_string(formula).evaluate(dict(zip(names, row, strict=True))) for row in rows)


def rubiks_cube(item):
    moves = reversed(metadata(item)["scramble_moves"].split())
    return " ".join(move[:-1] if move.endswith("'") else move + "'" for move in moves)


def rush_hour(item):
    """Breadth-first search, a square at a time."""
    start = "".join(item.question.split()[-6:])
    queue, seen = deque([(start, [])]), {start}
    while queue:
        board, moves = queue.popleft()
        if board[17] == "A":
            return " ".join(moves)
        for car in sorted(set(board) - set(".x")):
            first, last = board.index(car), board.rindex(car)
            stride = 1 if last - first < 6 else 6
            for sign, entered, left in (("+", last + stride, first), ("-", first - stride, last)):
                if 0 <= entered < 36 and board[entered] == "." and (stride == 6 or entered // 6 == first // 6):
                    cells = list(board)
                    cells[entered], cells[left] = car, "."
                    if (after := "".join(cells)) not in seen:
                        seen.add(after)
                        queue.append((after, [*moves, f"{car}{sign}1"]))
    raise AssertionError("the puzzle has no solution")


SOLVERS = {solver.__name__: solver for solver in (boxnet, graph_color, propositional_logic, rubiks_cube, rush_hour)}
