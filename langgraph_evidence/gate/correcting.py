"""Making an approver's correction into what the node, the function or the tool is given."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from langchain_core.messages import ToolMessage
from langgraph.types import Command
from pydantic import ValidationError

from langgraph_evidence.approval import exact
from langgraph_evidence.approval.action import with_signed_text
from langgraph_evidence.approval.correction import differences, name_of
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.rebuilding import check_signed, with_corrections
from langgraph_evidence.approval.ruling import Ask

Validate: TypeAlias = Callable[[Any, Collection[Any]], Any]
"""Takes corrected arguments and the names of those that changed, and returns them or raises."""


class Checked(NamedTuple):
    digest: str
    action: Any = None
    """As the objects that the gate was given."""
    fault: str | None = None


class Unchecked(NamedTuple):
    """A correction to check outside the gate's transaction, as that runs the application's code."""

    ask: Ask
    facts: Facts

    def check(self, action: object, validate: Validate | None) -> Checked:
        before, after = self.facts.action, self.facts.signed_action
        try:
            as_asked = exact.original(exact.in_order(before, self.ask.sections["action"]))
            action = with_corrections(with_signed_text(action, as_asked), before, after)
            if validate:
                action = validate(action, {path[0] for path, _, _ in differences(before, after)})
            check_signed(action, after)
        except ValidationError as error:
            causes = (" ".join([name_of(one["loc"]), one["msg"]]).strip() for one in error.errors())
            return Checked(self.facts.case.digest, fault="; ".join(causes))
        except Exception as error:
            return Checked(self.facts.case.digest, fault=str(error) or type(error).__name__)
        return Checked(self.facts.case.digest, action)


def flattening(validate: Validate, rest: str, proposed: Any) -> Validate:
    """For a function that takes `**rest`: a tool's schema knows those by their own names."""

    def flat(action: Any, changed: Collection[str]) -> Any:
        named = {key: value for key, value in action.items() if key != rest}
        inner = {key for key, value in action[rest].items() if value is not proposed[rest][key]}
        whole = validate(named | action[rest], inner | (named.keys() & changed))
        return {key: whole[key] for key in named} | {rest: {k: whole[k] for k in action[rest]}}

    return flat if rest in proposed else validate


def with_note(result: Any, call: str | None, note: str | None) -> Any:
    """A tool's result, with the note added to the message that answers its call."""
    if note is None:
        return result
    if isinstance(result, ToolMessage) and result.tool_call_id == call:
        old = result.content
        new = f"{old}\n\n{note}" if isinstance(old, str) else [*old, {"type": "text", "text": note}]
        return result.model_copy(update={"content": new})
    if isinstance(result, Command):
        return replace(result, update=with_note(result.update, call, note))
    if type(result) is dict:
        return {key: with_note(item, call, note) for key, item in result.items()}
    return [with_note(item, call, note) for item in result] if type(result) is list else result
