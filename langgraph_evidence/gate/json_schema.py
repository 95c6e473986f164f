"""Validating arguments against a tool's JSON Schema, and filling in its defaults.

LangChain does neither. The server behind the tool does both, after the signature.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import GateError

MAX_MESSAGE = 300
Path = tuple[str | int, ...]
Scoped = tuple[Any, Any]
"""A part of a schema, and the resolver for the references in it."""


def completed(schema: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A valid copy of `arguments` that leaves nothing to a default, or a `GateError`."""
    try:
        return _Schema(schema).complete(arguments)
    except GateError:
        raise
    except Unresolvable as error:
        problem = f"refers to {error.ref!r}, which is not in it and is never fetched"
    except RecursionError:
        problem = "or its arguments are nested too deeply"
    except Exception as error:  # A validator fails in many ways on a schema that is not one.
        problem = f"cannot be applied ({type(error).__name__}: {str(error)[:MAX_MESSAGE]})"
    raise GateError(f"the tool's schema {problem}")


class _Schema:
    def __init__(self, schema: dict[str, Any]) -> None:
        registry: Registry[Any] = Registry()  # Without one, jsonschema would download references.
        self.draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        self.validator = validator_for(schema, Draft202012Validator)(schema, registry=registry)
        self.root = schema, registry.resolver_with_root(self.draft.create_resource(schema))

    def complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.validate(arguments)
        while (filled := self.fill(arguments, [self.root], ())) != arguments:
            self.validate(arguments := filled)  # A default may bring a further condition into play.
        return arguments

    def validate(self, arguments: dict[str, Any]) -> None:
        if error := best_match(self.validator.iter_errors(arguments)):
            # The message begins with the value, which may be long, and ends with what is wrong.
            where = label(("action", *error.absolute_path))
            raise GateError(f"{where} is not valid: {error.message[-MAX_MESSAGE:]}")

    def accepts(self, value: Any, part: Scoped) -> bool:
        return next(self.validator.descend(value, part[0], resolver=part[1]), None) is None

    def inner(self, schema: Any, resolver: Any) -> Scoped:
        resource: Resource[Any] = self.draft.create_resource(schema)
        return schema, resolver.in_subresource(resource) if isinstance(schema, dict) else resolver

    def fill(self, value: Any, parts: list[Scoped], path: Path) -> Any:
        if not (parts and isinstance(value, dict | list)):
            return value
        parts = [each for part in parts for each in self.applying(value, part, path)]
        if isinstance(value, list):
            return [
                self.fill(item, self.below(parts, n), (*path, n)) for n, item in enumerate(value)
            ]
        value = dict(value)
        for key in [key for schema, _ in parts for key in schema.get("properties", ())]:
            if key not in value:
                below = self.below(parts, key)
                for default in self.defaults(below):
                    # Many schemas give null to mean "no default", though the type excludes it.
                    if default is not None or all(self.accepts(None, part) for part in below):
                        value.setdefault(key, copy.deepcopy(default))
        return {
            key: self.fill(item, self.below(parts, key), (*path, key))
            for key, item in value.items()
        }

    def included(self, schema: dict[str, Any], resolver: Any) -> Iterator[Scoped]:
        for keyword in ("$ref", "$dynamicRef"):
            if keyword in schema:
                found = resolver.lookup(schema[keyword])
                yield found.contents, found.resolver
        yield from (self.inner(each, resolver) for each in schema.get("allOf", ()))

    def defaults(self, parts: list[Scoped]) -> Iterator[Any]:
        """The defaults that these parts give, the nearest first."""
        for schema, resolver in parts:
            if isinstance(schema, dict) and "default" in schema:
                yield schema["default"]
            elif isinstance(schema, dict):
                options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
                yield from self.defaults(list(self.included(schema, resolver)))
                # Zod writes an optional value's default into one of the options.
                yield from (o["default"] for o in options if isinstance(o, dict) and "default" in o)

    def applying(self, value: Any, part: Scoped, path: Path) -> Iterator[Scoped]:
        """This part, and every other that it makes apply to the same value."""
        schema, resolver = part
        if not isinstance(schema, dict):
            return
        yield part
        more = list(self.included(schema, resolver))
        if "if" in schema:
            holds = self.accepts(value, self.inner(schema["if"], resolver))
            more.append(self.inner(schema.get("then" if holds else "else", True), resolver))
        for keyword in ("dependentSchemas", "dependencies") if isinstance(value, dict) else ():
            given = [each for key, each in schema.get(keyword, {}).items() if key in value]
            more += [self.inner(each, resolver) for each in given]
        for each in more:
            yield from self.applying(value, each, path)
        for keyword in ("anyOf", "oneOf"):
            options = [self.inner(each, resolver) for each in schema.get(keyword, ())]
            yield from self.chosen(value, options, path)

    def chosen(self, value: Any, options: list[Scoped], path: Path) -> list[Scoped]:
        """Of the options that fit, the one that knows most of the value's keys, as in pydantic."""

        def known(parts: list[Scoped]) -> int:
            names = {key for schema, _ in parts for key in schema.get("properties", ())}
            return len(names.intersection(value)) if isinstance(value, dict) else 0

        fitting = [option for option in options if self.accepts(value, option)]
        scored = [(known(parts := [*self.applying(value, o, path)]), parts, o) for o in fitting]
        most = max((score for score, _, _ in scored), default=0)
        best = [(parts, option) for score, parts, option in scored if score == most]
        results = [self.fill(value, [option], path) for _, option in best] if best[1:] else []
        if any(result != results[0] for result in results):
            raise GateError(
                f"{label(('action', *path))} fits several forms whose defaults differ; "
                "give all its fields"
            )
        return best[0][0] if best else []

    def below(self, parts: list[Scoped], key: str | int) -> list[Scoped]:
        """The parts that apply to one member or item."""
        found = []
        for schema, resolver in parts:
            if isinstance(key, int):
                first, rest = schema.get("prefixItems", ()), schema.get("items", True)
                if isinstance(rest, list):  # Before draft 2020-12.
                    first, rest = rest, schema.get("additionalItems", True)
                here = [first[key] if key < len(first) else rest]
            else:
                patterns = schema.get("patternProperties", {})
                here = [each for pattern, each in patterns.items() if re.search(pattern, key)]
                if key in schema.get("properties", ()):
                    here.insert(0, schema["properties"][key])
                here = here or [schema.get("additionalProperties", True)]
            found += [self.inner(each, resolver) for each in here]
        return found
