"""Hashes a user's code, with the helpers and constants that it uses, to notice when it is edited.

Code counts by its syntax tree, so comments, docstrings and layout do not. Installed libraries count only by name,
and files that the code opens are not read.
"""

import ast
import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

SCHEME = 2  # Runs store this number. Raise it whenever unchanged code would get another digest.

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent))
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"}
_MUTATORS |= {"remove", "setdefault", "update"}

# A file may be edited after its import. The first reading is the one that still runs.
_trees: WeakKeyDictionary[Any, ast.Module] = WeakKeyDictionary()


def code_digest(target: Any, path: Sequence[str] = ()) -> str:
    """Return the digest of a function, class, callable object or whole module, or of what `path` names in a module."""
    if inspect.ismodule(target) and not path:
        description = ast.unparse(_tree(target))
    else:
        state: set[str] = set()
        for _ in range(2):  # the first walk finds the variables that the code changes, and the second leaves them out
            walk = _Walk(frozenset(state))
            description = walk.variable(target, vars(target), path[0], path) if path else walk.describe(target)
            state = walk.written
    return hashlib.sha256(description.encode(errors="surrogatepass")).hexdigest()[:16]


class _Walk:
    """Describes an object, and the user's code and values that it reaches, as text."""

    def __init__(self, state: frozenset[str]) -> None:
        self.written: set[str] = set()
        self._state = state
        self._seen: dict[Any, Any] = {}

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | Number):
            return repr(value)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else value
            is_loop = not isinstance(value, tuple) and self._is_repeat(id(value), value)
            return "..." if is_loop else f"[{','.join(map(self.describe, items))}]"
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.describe(value.fget)
        if self._is_repeat(id(value), value):
            return "..."
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.isclass(value):
            return value.__name__ + "".join(self._members(vars(each)) for each in value.__mro__ if _is_users(each))
        members = getattr(value, "__dict__", {})
        if _is_users(type(value)):
            return self.describe(type(value)) + self._members(members)
        wrapped = value.__func__ if isinstance(value, staticmethod | classmethod) else members.get("__wrapped__")
        return type(value).__name__ + self.describe(wrapped)

    def variable(self, user: Any, scope: Mapping[str, Any], name: str, attributes: Iterable[str]) -> str:
        """Describe a global of the function or module `user`, whose code also names these `attributes`."""
        if name not in scope:
            return ""
        value = scope[name]
        if inspect.ismodule(value):
            if not _is_users(value) or self._is_repeat((id(value), *attributes), value):
                return value.__name__
            return "".join(self.variable(value, vars(value), each, attributes) for each in attributes)
        # A module's constant counts as it is written, since its value may be the time or a key from the environment.
        # A script's or a notebook's may have been set anywhere.
        counts_as_written = scope.get("__name__") != "__main__" and _is_users(user)
        body = _tree(user).body if counts_as_written else []
        statements = [each for each in body if not isinstance(each, _DEFINITIONS) and name in _stored(each)]
        if not statements:
            return "" if name in self._state else self.describe(value)
        if self._is_repeat((id(scope), name), scope):
            return "..."
        return "".join(self._code(user, scope, each) for each in statements)

    def _function(self, function: FunctionType) -> str:
        bound = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                bound[name] = cell.cell_contents
        if not _is_users(function):
            return function.__qualname__ + self._members(bound)
        # Defaults that are lists or dicts are usually caches. Their first value is in the source.
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        parts = [self._members(bound)]
        parts += [self.describe(each) for each in defaults if not isinstance(each, list | dict)]
        nodes = [node for node in ast.walk(_tree(function)) if _defines(node, function.__code__)]
        if nodes:
            return "".join(parts + [self._code(function, function.__globals__, node) for node in nodes])
        return "".join(parts) + self._bytecode(function, function.__code__)

    def _bytecode(self, function: FunctionType, code: CodeType) -> str:
        """Describe code without source, as when it is typed at a prompt or made by exec."""
        constants = tuple(each for each in code.co_consts if not inspect.iscode(each))
        parts = [self.describe((code.co_code, code.co_names, constants))]
        parts += [self.variable(function, function.__globals__, name, code.co_names) for name in code.co_names]
        parts += [self._bytecode(function, each) for each in code.co_consts if inspect.iscode(each)]
        return "".join(parts)

    def _code(self, user: Any, scope: Mapping[str, Any], node: ast.AST) -> str:
        """Describe the node's source, and the globals that it names."""
        nodes = list(ast.walk(node))
        if isinstance(node, _DEFINITIONS) and node.name not in ("__init__", "__post_init__"):
            self.written |= _mutated(node)
        own = {each.arg for each in nodes if isinstance(each, ast.arg)}
        if inspect.isfunction(user):
            own |= _stored(node) - _mutated(node)
        names = sorted({each.id for each in nodes if isinstance(each, ast.Name)} - own)
        attributes = sorted({each.attr for each in nodes if isinstance(each, ast.Attribute)})
        return ast.unparse(node) + "".join(self.variable(user, scope, name, attributes) for name in names)

    def _members(self, members: Mapping[str, Any]) -> str:
        names = [name for name in members if name not in self._state]
        names = [name for name in names if not name.startswith("__") or inspect.isfunction(members[name])]
        return "".join(name + self.describe(members[name]) for name in sorted(names))

    def _is_repeat(self, key: Any, owner: Any) -> bool:
        is_known = key in self._seen
        self._seen[key] = owner  # which keeps its id from being used again
        return is_known


def _is_users(thing: Any) -> bool:
    """Return whether a function, class or module is the user's own, and not Python's, a library's or ours."""
    if inspect.isfunction(thing):
        file = thing.__code__.co_filename
    elif "__main__" in (getattr(thing, "__module__", None), thing.__name__):
        return True
    else:
        file = getattr(inspect.getmodule(thing), "__file__", None) or "<frozen"
    return not (file.startswith((*_LIBRARIES, "<frozen")) or re.search(r"/(site|dist)-packages/", file))


def _tree(user: Any) -> ast.Module:
    """Parse the file or notebook cell of a function or module, without docstrings. It is empty without source."""
    if user not in _trees:
        try:
            tree = ast.parse("".join(inspect.findsource(user)[0]))
        except (OSError, SyntaxError):
            tree = ast.parse("")
        for node in ast.walk(tree):
            if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
                del node.body[0]
        _trees[user] = tree
    return _trees[user]


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if not isinstance(node, _DEFINITIONS):
        return False
    first = node.decorator_list[0] if node.decorator_list else node
    return (code.co_name, code.co_firstlineno) == (node.name, first.lineno)


def _stored(node: ast.AST) -> set[str]:
    """Return the names that the code assigns or changes."""
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)} | _mutated(node)


def _mutated(node: ast.AST) -> set[str]:
    """Return the variables and attributes that the code changes in place, as it would a cache or a counter."""
    names: set[str] = set()
    for each in ast.walk(node):
        match each:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update(declared)
            case ast.Attribute(_, attribute, ast.Store()):
                names.add(attribute)
            case ast.Subscript(owner, _, ast.Store()):
                names.add(_last_name(owner))
            case ast.Attribute(owner, method) if method in _MUTATORS:
                names.add(_last_name(owner))
    return names


def _last_name(node: ast.expr) -> str:
    """Return `cache` for `self.cache[key]`."""
    return ast.unparse(node).partition("[")[0].rpartition(".")[2]
