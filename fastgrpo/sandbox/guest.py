"""The script that runs inside the sandbox. It imports the standard library alone.

A solution and its tests are two such processes. Plain values cross between them as copies, and anything else as a
`Remote`. So a solution cannot read its tests, end them, change their builtins, or return what equals everything.
"""

import __future__

import ast
import builtins
import importlib
import json
import operator
import os
import pickle
import resource
import signal
import site
import sys
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, BinaryIO

PASSED = 42  # not 0, which a stray exit gives
PACKAGES = "/packages"
OUT_OF_TIME = (128 + signal.SIGXCPU, 128 + signal.SIGKILL)

_PLAIN = {f"builtins.{name}" for name in ("NoneType", "bool", "int", "float", "complex", "str", "bytes", "bytearray")}
_PLAIN |= {f"builtins.{name}" for name in ("list", "tuple", "dict", "set", "frozenset", "range", "slice")}
_PLAIN |= {f"collections.{name}" for name in ("Counter", "OrderedDict", "deque")}
_PLAIN |= {f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")}
_PLAIN |= {"decimal.Decimal", "fractions.Fraction"}
_COPIED: tuple[Any, ...] = (int, float, str, tuple, list, dict, set)
_FORWARDED: tuple[Callable[..., Any], ...] = (getattr, setattr, iter, next, len, bool, str, repr)
_FORWARDED += (operator.call, operator.getitem, operator.setitem)
_OPERATIONS = {function.__name__: function for function in _FORWARDED}
_ON_THE_TESTS = ("call", "iter", "next")  # an attribute of a test's function would lead to everything else


class Remote:
    """An object of the other process. It equals nothing but itself."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # numpy would read the memory that the other process points to
            raise AttributeError(name)
        return self._peer.ask("getattr", [self, name], {})


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments, **named: self._peer.ask(operation, [self, *arguments], named)


for _operation in _OPERATIONS.keys() - {"getattr"}:
    setattr(Remote, f"__{_operation}__", _forwarding(_operation))


class Peer:
    """One end of the channel. While it waits for a reply, it carries out what the other end asks."""

    def __init__(self, channel: int, operations: Container[str]) -> None:
        self.requests = 0
        self._reader: BinaryIO = os.fdopen(channel, "rb")
        self._writer: BinaryIO = os.fdopen(channel, "wb", closefd=False)
        self._operations = operations
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Remote] = {}

    def ask(self, operation: str, arguments: list[Any], named: dict[str, Any]) -> Any:
        self.requests += 1
        self.send("ask", operation, arguments, named)
        kind, value, after = self.serve()
        if kind == "raise":
            error = getattr(builtins, value)
            is_fair = issubclass(error, Exception) and (error is not StopIteration or operation == "next")
            raise error(after) if is_fair else RuntimeError(after)
        for own, changed in zip([*arguments, *named.values()], after, strict=True):  # a function may work in place
            if type(own) is type(changed) is list:
                own[:] = changed
            elif type(own) is type(changed) and type(own) in (dict, set):
                own.clear()
                own.update(changed)
        return value

    def serve(self) -> Any:
        """Answer requests, until a message arrives that is not one."""
        while (message := self._receive())[0] == "ask":
            _, operation, arguments, named = message
            try:
                if operation not in self._operations:
                    raise TypeError("a test's own objects can only be called or iterated")
                value = _OPERATIONS[operation](*arguments, **named)
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self.send("raise", kind.__name__, str(error))
            else:
                self.send("return", value, [*arguments, *named.values()])
        return message

    def send(self, *message: Any) -> None:
        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(self._reference)

        Pickler(self._writer, 5).dump(message)
        self._writer.flush()

    def _receive(self) -> Any:
        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(self._resolve)

            def find_class(self, module: str, name: str) -> Any:
                if f"{module}.{name}" not in _PLAIN:
                    raise pickle.UnpicklingError(name)
                return super().find_class(module, name)

        try:
            return Unpickler(self._reader).load()
        except Exception:  # the other side has gone. No test's `except` may turn that into a pass
            os._exit(1)

    def _reference(self, value: Any) -> Any:
        """Return how a value crosses: None for a plain one, or else as a copy, or as its owner and its number."""
        kind = value if isinstance(value, type) else type(value)
        if f"{kind.__module__}.{kind.__name__}" in _PLAIN:
            return None
        if isinstance(value, Remote):
            return "yours", vars(value)["_number"]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return "copy", value.tolist()
        for base in _COPIED:  # a namedtuple or a defaultdict
            if isinstance(value, base):
                return "copy", base(value)
        self._lent[id(value)] = value
        return "mine", id(value)

    def _resolve(self, reference: tuple[str, Any]) -> Any:
        owner, value = reference
        if owner == "mine":
            return self._borrowed.setdefault(value, Remote(self, value))
        return self._lent[value] if owner == "yours" else value


def run(code: str, echo: bool, inline_threads: bool) -> None:
    namespace = {"__name__": "__main__"}
    if inline_threads and "threading" in code:
        thread = importlib.import_module("threading").Thread
        thread.start = lambda self: self.run()
        thread.join = lambda *_, **__: None
    try:
        program = ast.parse(code, "<code>")
        ends_in_expression = program.body and isinstance(program.body[-1], ast.Expr)
        last = program.body.pop() if echo and ends_in_expression else None
        exec(compile(program, "<code>", "exec"), namespace)
        if last:
            exec(compile(ast.Interactive([last]), "<code>", "single"), namespace)
    except Exception as error:
        sys.exit("".join(traceback.format_exception_only(error)).rstrip())


def load(readings: list[str], context: list[str], name: str | None) -> dict[str, Any]:
    """Run a `sandbox.Solution`, and return its names."""
    solution = sys.modules["solution"] = ModuleType("solution")
    _prepare(context, vars(solution))
    vars(solution).pop(name or "", None)  # an import in the context may have brought the very function
    exec(_first_compiled(readings), vars(solution))
    return vars(solution)


def _first_compiled(readings: list[str]) -> CodeType:
    for code in readings:
        with suppress(SyntaxError):
            return compile(code, "<code>", "exec")
    sys.exit("The code is not Python.")


def _prepare(statements: list[str], namespace: dict[str, Any]) -> None:
    """Run a prompt's code. Its annotations may name what only the solution defines, and its examples may fail."""
    for source in statements:
        with suppress(Exception):
            exec(compile(source, "<prompt>", "exec", __future__.annotations.compiler_flag), namespace)


def call(solution: dict[str, Any], arguments: str) -> None:
    """Print what the function returns. What the solution prints goes nowhere."""
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        names = load(**solution)
        name = solution["name"]
        is_method = hasattr(names.get("Solution"), name)
        function = getattr(names["Solution"](), name) if is_method else names[name]
        result.write(json.dumps(function(*json.loads(arguments)), default=lambda value: value.tolist()))


def serve(solution: dict[str, Any], channel: int) -> None:
    """Hand the solution's names to the tests, and carry out what they ask."""
    peer = Peer(channel, _OPERATIONS)
    names = {name: value for name, value in load(**solution).items() if not name.startswith("__")}
    peer.send("names", {name: value for name, value in names.items() if not isinstance(value, ModuleType)})
    peer.serve()


def test(tests: list[str], entry_point: str | None, helpers: list[str], defined: list[str], channel: int) -> None:
    """Exit with PASSED if every statement, `check`, test function and test class passes, and any used the solution."""
    peer = Peer(channel, _ON_THE_TESTS)
    _, names = peer.serve()
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(solution).update(_names_for([*helpers, *tests], names, [entry_point, *defined]))
    namespace = {**vars(solution), "__name__": "__main__"}
    _prepare(helpers, namespace)  # the prompt's own, whatever the solution has under their names
    for source in tests:
        if "unittest" in source:
            vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # its classes are run below
        before = dict(namespace)
        exec(compile(source, "<test>", "exec"), namespace)
        for name, value in list(namespace.items()):
            if name == "check" and entry_point and before.get(name) is not value:
                value(eval(entry_point, namespace | vars(solution)))
            elif before.get(name) is not value and not isinstance(value, Remote):
                _run_if_test(name, value)
    sys.exit(PASSED if peer.requests else 1)


def _names_for(tests: list[str], names: dict[str, Any], defined: Container[str | None]) -> dict[str, Any]:
    """Return the solution's names, less those that could stand in for a builtin or a module that the tests rely on."""
    nodes = [node for source in tests for node in ast.walk(ast.parse(source))]
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    modules = (owners & sys.stdlib_module_names) - bound
    # Tests that name nothing but builtins can only mean a solution that is named like one, such as `sum`.
    has_other_names = any(not hasattr(builtins, name) for name in used - modules - bound)
    given = {}
    for name, value in names.items():
        hides_builtin = has_other_names and hasattr(builtins, name) and name not in defined
        if not (name.startswith("__") or hides_builtin):
            given[name] = value
    return given | {name: importlib.import_module(name) for name in modules}


def _run_if_test(name: str, value: Any) -> None:
    if isinstance(value, type) and hasattr(value, "assertEqual"):
        unittest = sys.modules["unittest"]
        assert unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful()
    elif isinstance(value, type) and name.startswith("Test"):
        for method in dir(value):
            if method.startswith("test"):
                _run_if_test(method, getattr(value(), method))
    elif name.startswith("test") and hasattr(value, "__code__"):
        required = value.__code__.co_argcount - len(value.__defaults__ or ()) - hasattr(value, "__self__")
        result = None if required else value()  # one with arguments is a helper
        if hasattr(result, "__await__"):
            importlib.import_module("asyncio").run(result)


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as file:
        orders = json.load(file)
    resource.setrlimit(resource.RLIMIT_CPU, (orders["seconds"], orders["seconds"] + 1))
    for kind, most in (
        (resource.RLIMIT_AS, orders["megabytes"] * 2**20),
        (resource.RLIMIT_FSIZE, orders["output_bytes"]),
        (resource.RLIMIT_NOFILE, max(64, orders["args"].get("channel", 0) + 1)),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    _, most_stack = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (most_stack, most_stack))  # the limit on memory covers it
    sys.set_int_max_str_digits(0)
    sys.path.append(PACKAGES)
    site.setquit()  # programs call exit(), which Python leaves out with its site packages
    jobs: dict[str, Callable[..., None]] = {"run": run, "call": call, "serve": serve, "test": test}
    jobs[orders["job"]](**orders["args"])


if __name__ == "__main__":
    main()
