"""Making mutants with mutmut's operators, and putting one into the running process."""

import hashlib
import inspect
import operator
import re
import sys
from collections import Counter
from dataclasses import dataclass, is_dataclass
from functools import cache, cached_property, lru_cache
from importlib import import_module
from pathlib import Path

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.file_mutation import MutationVisitor
from mutmut.mutation.mutators import mutation_operators, operator_if_exp
from mutmut.mutation.pragma_handling import get_ignored_lines

from tests.mutation.targets import PACKAGE


def _never(node):
    """`if x:` becomes `if (x) and False:`, which switches one check off."""
    yield next(iter(operator_if_exp(node)))


def _not_called(node):
    if isinstance(node.value, cst.Call | cst.Yield):
        # Still a generator, if this was its only `yield`.
        nothing = "(yield from ())" if isinstance(node.value, cst.Yield) else "None"
        yield node.with_changes(value=cst.parse_expression(nothing))


OPERATORS = [*mutation_operators, (cst.If, "never", _never), (cst.Expr, "call", _not_called)]


class _Visitor(MutationVisitor):
    def _skip_node_and_children(self, node):
        # mutmut leaves out decorated functions, and with them every property.
        return not isinstance(node, cst.FunctionDef) and super()._skip_node_and_children(node)


class _Replacing(cst.CSTTransformer):
    def __init__(self, changes):
        self.changes = changes

    def on_leave(self, original, updated):
        return self.changes.get(original, updated)


@dataclass(eq=False)
class Part:
    """A function, a method, or another statement of a module or a class."""

    path: Path
    module: cst.Module
    node: cst.CSTNode
    owner: cst.ClassDef | None
    lines: range

    @cached_property
    def text(self):
        return self.module.code_for_node(self.node)

    @property
    def is_function(self):
        return isinstance(self.node, cst.FunctionDef)

    @cached_property
    def statements(self):
        """What has to run again for a change in this part to take effect."""
        if self.owner and self.is_function:
            return [cst.ClassDef(self.owner.name, cst.IndentedBlock([self.node]))]
        if self.owner or self.is_function:
            return [self.owner or self.node]
        found, names = [], _assigned(self.node)  # A constant, and those that are made from it.
        for node in filter(_assigned, self.module.body):
            if names & _names(node):
                found.append(node)
                names = names | _assigned(node)
        return found


@cache
def _names(node):
    return {name.value for name in m.findall(node, m.Name())}


@cache
def _assigned(node):
    if not isinstance(node, cst.SimpleStatementLine):
        return set()
    targets = [
        each.target for each in m.findall(node, m.AssignTarget() | m.AnnAssign() | m.AugAssign())
    ]
    return set().union(*map(_names, targets))


@lru_cache(2048)
def _compiled(part, mutants):
    replacing = _Replacing({mutant.original: mutant.mutated for mutant in mutants})
    text = "".join(part.module.code_for_node(node.visit(replacing)) for node in part.statements)
    return compile(f"from __future__ import annotations\n{text}", "<mutant>", "exec")


def prepare(mutants, unchanged=()):
    """The function that puts these mutants, which must not overlap, into its process."""
    parts = {part: [] for part in unchanged}
    for mutant in mutants:
        parts.setdefault(mutant.part, []).append(mutant)
    codes = {part: _compiled(part, tuple(own)) for part, own in parts.items()}

    def install():
        # A changed default brings its whole class along, so the methods' mutants come after it.
        for part, code in sorted(codes.items(), key=lambda item: item[0].is_function):
            module = import_module(".".join(part.path.with_suffix("").parts))
            made, old = dict(vars(module)), dict(vars(module))
            exec(code, made)
            for name in [name for name in old if made[name] is not old[name]]:
                # Everyone holds the old function or class, so the new code moves into that.
                if not ((part.owner or part.is_function) and _graft(old[name], made[name])):
                    _rebind(name, old[name], made[name])

    return install


def _graft(old, new):
    if inspect.isclass(old) and inspect.isclass(new):
        for name, member in vars(new).items():
            if name == "__init__" and is_dataclass(new):
                old.__init__ = member  # A dataclass keeps its defaults here.
            elif name in vars(old):
                _graft(vars(old)[name], member)
        return True
    for inner in ("fget", "func", "__func__", "__wrapped__"):
        if hasattr(old, inner) and hasattr(new, inner):
            return _graft(getattr(old, inner), getattr(new, inner))
    if not (inspect.isfunction(old) and inspect.isfunction(new)):
        return False
    old.__code__, old.__defaults__ = new.__code__, new.__defaults__
    old.__kwdefaults__ = new.__kwdefaults__
    return True


def _rebind(name, old, new):
    """A constant, also where another module has imported it."""
    for key, module in list(sys.modules.items()):
        if key.startswith((PACKAGE, "tests")) and vars(module).get(name, new) is old:
            setattr(module, name, new)


@dataclass(eq=False)
class Mutant:
    id: str
    """The same for as long as its part's text is, wherever the file or the part is moved."""
    part: Part
    start: tuple[int, int]
    end: tuple[int, int]
    original: cst.CSTNode
    mutated: cst.CSTNode

    @property
    def line(self):
        return self.start[0]

    def overlaps(self, other):
        if self.part.path != other.part.path:
            return False
        if not (self.part.is_function or other.part.is_function):  # One could undo the other.
            return not {*self.part.statements}.isdisjoint(other.part.statements)
        return self.start < other.end and other.start < self.end

    def change(self):
        """`before [old -> new] after`, on one line."""
        old, new = (
            re.findall(r"\s?(?:\w+|\S)", " ".join(self.part.module.code_for_node(node).split()))
            for node in (self.original, self.mutated)
        )
        start = _shared(old, new)
        end = _shared(old[start:][::-1], new[start:][::-1])
        was, now = ("".join(words[start : len(words) - end]).strip()[:60] for words in (old, new))
        before, after = "".join(old[:start])[-30:], "".join(old[len(old) - end :])[:20]
        return f"{before}[{was} -> {now}]{after}"


def _shared(one, other):
    """How many items both start with."""
    return [*map(operator.eq, one, other), False].index(False)


def mutants_of(path):
    text = path.read_text(encoding="utf-8")
    wrapper = MetadataWrapper(cst.parse_module(text))
    visitor = _Visitor(OPERATORS, get_ignored_lines(str(path), text, wrapper, None))
    wrapper.visit(visitor)
    module, spans, parts = wrapper.module, wrapper.resolve(PositionProvider), {}
    for top in module.body:
        owner = top if isinstance(top, cst.ClassDef) else None
        for node in owner.body.body if owner else [top]:
            lines = range(spans[node].start.line, spans[node].end.line + 1)
            parts |= dict.fromkeys(lines, Part(path, module, node, owner, lines))
    seen = Counter()
    for mutation in visitor.mutations:
        span = mutation.source_span
        start, end = (span.start_line, span.start_column), (span.end_line, span.end_column)
        # A compound statement outside any function, such as `if __name__ == ...`, ran at import.
        if (part := parts.get(span.start_line)) and (part.is_function or _assigned(part.node)):
            digest = hashlib.sha256(f"{path.name}{part.text}".encode()).hexdigest()[:6]
            seen[digest] += 1
            id = f"{digest}.{seen[digest]}"
            yield Mutant(id, part, start, end, mutation.original_node, mutation.mutated_node)
