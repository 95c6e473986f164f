"""A correction: a request with some leaves of its action replaced, which an approver signs instead.

The corrected request has the same id and the same other fields. Its header names the digest that it
`corrects`, so no signature on either form counts for the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pydantic import ValidationError

from langgraph_evidence.approval.action import to_json
from langgraph_evidence.approval.conditions import kind_of, names, number
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.approval.receipt import MAX_CHANGES, MAX_VALUE, Change, Edit
from langgraph_evidence.approval.request import Path, Request, assemble, pointer, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.errors import EvidenceError, GateError, ReceiptRefused
from langgraph_evidence.record.canonical import Json, canonical, new_id


def name_of(path: Path) -> str:
    """A field of the action, as a policy and an approver name it."""
    return ".".join(map(str, path))


def leaf_at(request: Request, dotted: object) -> tuple[Path, Json]:
    """The one leaf of the action that an approver means."""
    rule, action = request.header.rule, request.sections["action"]
    found = [leaf for leaf in walk(action) if name_of(leaf[0]) == dotted]
    if len(found) != 1:
        what = "more than one field" if found else "no single value"
        raise _refusal(rule, f"the action has {what} at {quote(str(dotted))}; {_offer(rule)}")
    return found[0]


def edit_of(request: Request, wanted: Mapping[str, object]) -> Edit:
    """What an approver wants, by dotted path, as it goes into their receipt."""
    if not isinstance(wanted, Mapping):
        raise EvidenceError('edit must map paths to values, such as {"amount": 300}')
    rule, changes = request.header.rule, []
    for dotted, value in wanted.items():
        path, old = leaf_at(request, dotted)
        try:
            new = to_json(value, f"action.{dotted}")
        except GateError as error:
            raise _refusal(rule, str(error)) from None
        if isinstance(old, str) and number(old) is not None and type(new) in (int, float):
            new = canonical(new)  # A decimal is signed as text.
        if fault := fault_of(rule, path, old, new):
            raise _refusal(rule, fault)
        if canonical(new) != canonical(old):
            changes.append({"path": path, "value": new, "salt": new_id()})
    if not changes:
        raise _refusal(rule, "the correction changes nothing; sign without one")
    try:
        return Edit.model_validate({"digest": request.digest, "changes": changes})
    except ValidationError:
        most = f"{MAX_CHANGES} fields, of {MAX_VALUE:,} characters each"
        raise _refusal(rule, f"a correction has at most {most}") from None


def corrected(request: Request, edit: Edit) -> Request:
    """The request that the approver signed. Raises unless its rule allows each change."""
    rule, changes = request.header.rule, {("action", *one.path): one for one in edit.changes}
    try:
        digest = request.digest
    except EvidenceError as error:
        raise _refusal(rule, str(error)) from None
    if edit.digest != digest:
        raise ReceiptRefused(
            "action_changed", f"request {request.id} is no longer as the correction found it"
        )
    leaves = dict(walk(dict(request.sections)))
    for path, change in changes.items():
        if fault := fault_of(rule, path[1:], leaves.get(path, {}), change.value):
            raise _refusal(rule, fault)
        leaves[path] = change.value
    sections = assemble(leaves.items())
    try:
        plain = canonical(to_json(sections["action"])) == canonical(sections["action"])
    except (GateError, ValueError) as error:
        raise _refusal(rule, str(error)) from None
    if not plain or not any(differences(request.sections["action"], sections["action"])):
        raise _refusal(rule, "the correction changes nothing, or cannot be signed exactly")
    salts = {**request.salts, **{pointer(path): one.salt for path, one in changes.items()}}
    header = request.header.model_copy(update={"corrects": digest})
    return replace(request, header=header, sections=sections, salts=salts)


def is_editable(rule: Match, path: Path, whole: bool = True) -> bool:
    """An editable path also covers the leaves beneath it. A withheld path is not `whole`."""
    patterns = (dotted.split(".") for dotted in rule.editable)
    patterns = (keys if whole else keys[: len(path) or 1] for keys in patterns)
    return any(len(keys) <= len(path) and all(map(names, keys, path)) for keys in patterns)


def fault_of(rule: Match, path: Path, old: Json, new: Json) -> str | None:
    """Why a leaf of the action may not change so. It quotes no value."""
    name = visible(name_of(path))
    if not is_editable(rule, path):
        return f"{name} is not editable; {_offer(rule)}"
    if not isinstance(old, str | int | float):
        return f"{name} holds no text, number or boolean, so it cannot be corrected"
    if kind_of(old) != kind_of(new):
        return f"{name} is {kind_of(old)}, and cannot become {kind_of(new)}"
    return None


def check_whole(request: Request, positions: Iterable[int], changes: Iterable[Change]) -> None:
    """JSON does not tell 400 from 400.0, so a request's row lists the fields that were integers."""
    whole = set(positions)
    paths = {leaf.path[1:] for at, leaf in enumerate(request.leaves) if at in whole}
    for change in changes:
        if change.path in paths and isinstance(change.value, float) and change.value % 1:
            name = visible(name_of(change.path))
            raise _refusal(request.header.rule, f"{name} is a whole number, and must stay one")


def whole_numbers(request: Request) -> list[int]:
    return [
        at
        for at, leaf in enumerate(request.leaves)
        if type(leaf.value) is int and leaf.path[0] == "action"
        if is_editable(request.header.rule, leaf.path[1:])
    ]


def overreach(proposed: Request, signed: Request) -> str | None:
    """Why one request is not a permitted correction of the other."""
    before, after = ([*walk(dict(each.sections))] for each in (proposed, signed))
    if [path for path, _ in before] != [path for path, _ in after]:
        return "it adds, moves or removes a field"
    for path, old, new in differences(dict(proposed.sections), dict(signed.sections)):
        if path[0] != "action":
            return "it changes more than the action"
        if fault := fault_of(proposed.header.rule, path[1:], old, new):
            return fault
    return None


def differences(before: Json, after: Json) -> Iterator[tuple[Path, Json, Json]]:
    """Each leaf that both have and that differs, with its old and its new value."""
    old = dict(walk(before))
    for path, new in walk(after):
        if path in old and canonical(old[path]) != canonical(new):
            yield path, old[path], new


def for_model(before: Json, after: Json, reason: str) -> str:
    changes = "; ".join(
        f"{name_of(path)} was {canonical(old)} and is now {canonical(new)}"
        for path, old, new in differences(before, after)
    )
    return (
        f"An approver corrected this call before it ran: {changes}. Reason: {reason}\n"
        "That is settled. Do not call the tool again for the original values or the difference."
    )


def further_rule(own: Match, corrected: Match) -> Match | None:
    """The corrected action's rule, if that asks for more than the request's own."""
    return None if own.covers(corrected) else corrected


def _offer(rule: Match) -> str:
    return f"it lets an approver change {listed(rule.editable or ['nothing'])}"


def _refusal(rule: Match, cause: str) -> ReceiptRefused:
    return ReceiptRefused("not_editable", f"rule {quote(rule.name or '')}: {cause}")
