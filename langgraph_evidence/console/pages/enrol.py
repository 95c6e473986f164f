"""Making a passkey, and the lines that put it into the policy. The file is never written here."""

from __future__ import annotations

import json
import re

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel, Field

from langgraph_evidence.approval import webauthn
from langgraph_evidence.approval.show import visible
from langgraph_evidence.console.context import Visit, Visiting
from langgraph_evidence.errors import EvidenceError

router = APIRouter()


class Enrolment(BaseModel):
    person: str = Field(max_length=200)
    credential: str
    public_key: str


class Instruction(BaseModel):
    say: str
    lines: str = ""


def _relying_party(visit: Visit) -> str | None:
    """The relying party for a passkey made at this address, which cannot be an IP address."""
    if visit.site:
        return visit.site.relying_party
    if visit.origin != str(origin := visit.console.origin):
        return None
    named = visit.policy and visit.policy.passkeys and visit.policy.passkeys.relying_party
    return named if named and f".{origin.name}".endswith(f".{named}") else origin.name


@router.get("/enrol")
def page(visit: Visiting) -> Response:
    people = list(visit.policy.approvers) if visit.policy and visit.may_read else []
    return visit.page("enrol.html", party=_relying_party(visit), people=people)


@router.post("/enrol")
def enrol(visit: Visiting, new: Enrolment) -> list[Instruction]:
    policy, person = visit.require_policy(), new.person.strip()
    if not person or visible(person) != person:
        raise EvidenceError("give an approver id with no backslash or invisible character")
    try:
        line = webauthn.passkey_line(*map(webauthn.decode, (new.credential, new.public_key)))
    except ValueError:
        raise EvidenceError("the passkey is not base64url") from None
    if visit.console.on_enrol and visit.may_read:
        return [Instruction(say=visit.console.on_enrol(person, line))]

    key = person if re.fullmatch(r"[A-Za-z0-9_-]+", person) else _toml(person)
    table, entry = f"[approvers.{key}]", f"passkeys = [{_toml(line)}]"
    # A stranger is not told who is in the policy.
    known = policy.approvers.get(person) if visit.may_read else None
    if known and known.passkeys:
        steps = [
            Instruction(say=f"Add this to the passkeys list under {table}.", lines=_toml(line))
        ]
    elif known:
        steps = [Instruction(say=f"Add this line under {table}.", lines=entry)]
    else:
        say = "Add this table and fill in the roles. If it is there already, add only the passkey."
        steps = [Instruction(say=say, lines=f"{table}\nroles = []\n{entry}")]
    if visit.site is None:
        site = f"relying_party = {_toml(_relying_party(visit))}\norigins = [{_toml(visit.origin)}]"
        verb = "Make the [passkeys] table allow" if policy.passkeys else "Add this table to allow"
        steps.append(
            Instruction(say=f"{verb} signing at this address.", lines=f"[passkeys]\n{site}")
        )
    return steps


def _toml(text: str | None) -> str:
    return json.dumps(text, ensure_ascii=False)
