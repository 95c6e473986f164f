"""Making mutants with mutmut's operators, and putting one into the running process."""

import hashlib
import inspect
import operator
import re
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.file_mutation import MutationVisitor, deep_replace
from mutmut.mutation.mutators import mutation_operators, operator_if_exp
from mutmut.mutation.pragma_handling import get_ignored_lines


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


@dataclass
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

    def install(self, node):
        """Run the changed statement, and move its code into the objects that everyone holds."""
        owner = self.owner
        if owner and isinstance(node, cst.FunctionDef):
            node = cst.ClassDef(owner.name, cst.IndentedBlock([node]))
        elif owner:
            node = deep_replace(owner, self.node, node)
        module = import_module(".".join(self.path.with_suffix("").parts))
        made, old = dict(vars(module)), dict(vars(module))
        # The future import, and the padding that keeps tracebacks near the right line.
        head = "from __future__ import annotations" + "\n" * max(self.lines[0] - 2, 1)
        exec(compile(head + self.module.code_for_node(node), module.__file__, "exec"), made)
        for name, new in made.items():
            if name in old and new is not old[name] and not _graft(old[name], new):
                _rebind(module, name, old[name], new)


def _graft(old, new):
    if inspect.isclass(old) and inspect.isclass(new):
        for name, member in vars(new).items():
            if name == "__init__" and member.__code__.co_filename == "<string>":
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


def _rebind(home, name, old, new):
    """A constant, also where another module of the package has imported it."""
    package = home.__name__.partition(".")[0]
    for module in [each for key, each in sys.modules.items() if key.startswith(package)]:
        if name in vars(module) and vars(module)[name] is old:
            setattr(module, name, new)


@dataclass
class Mutant:
    id: str
    """The same for as long as its part's text is, wherever the file or the part is moved."""
    part: Part
    line: int
    original: cst.CSTNode
    mutated: cst.CSTNode

    def install(self):
        self.part.install(deep_replace(self.part.node, self.original, self.mutated))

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
        line = mutation.source_span.start_line
        # A compound statement outside any function, such as `if __name__ == ...`, ran at import.
        part = parts.get(line)
        if part and isinstance(part.node, cst.FunctionDef | cst.SimpleStatementLine):
            digest = hashlib.sha256(f"{path.name}{part.text}".encode()).hexdigest()[:6]
            seen[digest] += 1
            id = f"{digest}.{seen[digest]}"
            yield Mutant(id, part, line, mutation.original_node, mutation.mutated_node)
