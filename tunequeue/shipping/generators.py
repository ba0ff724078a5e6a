"""Random generators that nobody seeded. Each trial gets its own, where a copy would make all trials draw alike."""

import ast
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy

from tunequeue.shipping import script

_LEAST_ENTROPY = 2**96  # the system gives 128 bits, and people choose small seeds or write large ones down
_DRAWS = re.compile(r"rand[a-z_]*|Random(State)?|default_rng|shuffle|permutation|sample|choices?|train_test_split")


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _has_seed(call: ast.Call) -> bool:
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(not (isinstance(value, ast.Constant) and value.value is None) for value in given)


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def new(kind: type, bits: type | None = None) -> object:
    """Pickled in place of an unseeded generator."""
    return kind(bits()) if bits else kind()


class Unseeded:
    """Tells them from seeded ones: NumPy's by the seed that they keep, and Python's by the code that made them."""

    def __init__(self, nodes: Iterable[ast.AST], namespaces: Iterable[Mapping[str, Any]], argv: list[str]) -> None:
        self._written = {int(digits) for argument in argv for digits in re.findall(r"\d{29,60}", argument)}
        bare, seeded = set[str](), set[str]()
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, int):
                self._written.add(node.value)
            elif isinstance(node, ast.Call) and _called(node) in ("seed", "setstate") and _has_seed(node):
                seeded.add(ast.unparse(node.func).rpartition(".")[0].rpartition(".")[2])
            for target, value in script.assigned(node) if isinstance(node, ast.stmt) else ():
                if isinstance(value, ast.Call) and _called(value) == "Random":
                    (seeded if _has_seed(value) else bare).add(_last_name(target))
        self._pythons = {id(found) for names in namespaces for found in _named(names, bare - seeded)}

    def __contains__(self, obj: Any) -> bool:
        if type(obj) is random.Random:
            return id(obj) in self._pythons
        entropy = getattr(getattr(_bits(obj), "_seed_seq", None), "entropy", None)
        return isinstance(entropy, int) and entropy >= _LEAST_ENTROPY and entropy not in self._written

    def reduction(self, obj: object) -> Any:
        if obj not in self:
            return None
        return new, (type(obj),) if type(obj) is random.Random else (type(obj), type(_bits(obj)))


def _bits(obj: Any) -> Any:
    return obj._bit_generator if type(obj) in (numpy.random.Generator, numpy.random.RandomState) else None


def _named(namespace: Mapping[str, Any], names: set[str]) -> Iterator[object]:
    """The globals with these names, and such attributes of the others."""
    for name, value in list(namespace.items()) if names else ():
        if name in names:
            yield value
        try:
            attributes = object.__getattribute__(value, "__dict__")  # a lazy proxy must not be woken
        except AttributeError:
            continue
        yield from (attributes[name] for name in names if name in attributes)


def reseed(generator: Any) -> None:
    """In place, for a generator that a trial has inherited from its fork server."""
    if bits := _bits(generator):
        bits.state = type(bits)().state
    else:
        generator.seed()


def drawn_on_import(statements: list[ast.stmt], known: set[str]) -> set[str]:
    """The globals of a module that another import would draw differently. `known` are those of other modules."""
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    functions |= {
        kind.name: method
        for kind in statements
        for method in (kind.body if isinstance(kind, ast.ClassDef) else ())
        if isinstance(kind, ast.ClassDef) and isinstance(method, ast.FunctionDef) and method.name == "__init__"
    }
    drawn: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) or script.is_guard(statement):
            continue
        used = script.names(statement, ast.Load)
        nodes = [
            node for tree in (statement, *(functions[n] for n in used & functions.keys())) for node in ast.walk(tree)
        ]
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if any(_called(call).endswith(("seed", "seed_everything")) and _has_seed(call) for call in calls):
            break  # all that follows comes out the same
        if (used | attributes) & (drawn | known) or (any(map(_draws, calls)) and not _is_seeded(calls, statements)):
            shuffled = [call.args[0] for call in calls if _called(call) == "shuffle" and call.args]
            drawn |= script.names(statement, ast.Store).union(*(script.names(node, ast.Load) for node in shuffled))
    return drawn


def _draws(call: ast.Call) -> bool:
    return any(map(_DRAWS.fullmatch, ast.unparse(call.func).split(".")))


def _is_seeded(calls: list[ast.Call], statements: list[ast.stmt]) -> bool:
    """Whether these calls are given a seed, or use a generator that the module has made from one."""

    def seeds(call: ast.Call) -> bool:
        makes_one = _called(call) in ("default_rng", "RandomState", "Random", "PRNGKey") and _has_seed(call)
        return makes_one or any(keyword.arg in ("seed", "random_state", "generator") for keyword in call.keywords)

    made = [s for s in statements if isinstance(s, ast.Assign) and isinstance(s.value, ast.Call) and seeds(s.value)]
    generators = script.names(ast.Module(list(made), []), ast.Store)
    return any(seeds(call) or script.names(call.func, ast.Load) & generators for call in calls)
