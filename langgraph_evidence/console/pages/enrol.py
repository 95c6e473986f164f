"""Making a passkey, and asking an admin to enrol it or giving the lines for the policy file."""

from __future__ import annotations

import json
import re

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel, Field

from langgraph_evidence.approval import webauthn
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.show import visible
from langgraph_evidence.console.context import Visit, Visiting, require_reader
from langgraph_evidence.console.oidc import MAX_ID
from langgraph_evidence.errors import EvidenceError

SHOWN = 5
_PROOF = "Send it in a way that proves it is from you. None of it is secret."
router = APIRouter()


class Enrolment(BaseModel):
    person: str = Field(max_length=MAX_ID)
    credential: str
    public_key: str
    name: str = Field("", max_length=200)
    roles: list[str] = Field([], max_length=100)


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


def _asks_an_admin(visit: Visit, person: str | None) -> bool:
    """The key of someone who has a role that cannot be granted belongs in the policy file."""
    if not (visit.policy and (terms := visit.policy.enrolment) and visit.site):
        return False
    listed = visit.policy.as_written.approvers.get(person or "")
    return not (listed and visit.may_read) or {*listed.roles} <= {*terms.grants}


@router.get("/enrol")
def page(visit: Visiting) -> Response:
    people, person = visit.policy.approvers if visit.policy and visit.may_read else {}, visit.person
    asks = _asks_an_admin(visit, person)
    if asks and not visit.may_read and visit.console.company_sign_in:
        require_reader(visit)
    return visit.page(
        "enrol.html",
        party=_relying_party(visit),
        people=list(people),
        asks=asks and visit.may_read,
        me=people.get(person or ""),
        requests=visit.ledger.changes_about(person)[-SHOWN:] if asks and person else [],
    )


@router.post("/enrol")
def enrol(visit: Visiting, new: Enrolment) -> list[Instruction]:
    """No instructions mean that the page, loaded again, says where things stand."""
    policy, person = visit.require_policy(), new.person.strip()
    if not person or visible(person) != person:
        raise EvidenceError("give an approver id with no backslash or invisible character")
    try:
        line = webauthn.passkey_line(*map(webauthn.decode, (new.credential, new.public_key)))
    except ValueError:
        raise EvidenceError("the passkey is not base64url") from None
    if visit.console.on_enrol and visit.may_read:
        return [Instruction(say=visit.console.on_enrol(person, line))]
    if not _asks_an_admin(visit, person):
        return _for_the_file(visit, policy, person, line)
    if not visit.may_read:  # A stranger opens no request.
        return [
            Instruction(say=f"Send this line to an admin, who can enrol it. {_PROOF}", lines=line)
        ]
    if visit.person not in (None, person):
        raise EvidenceError(f"you are signed in as {visit.person}, and can ask only for yourself")
    asked = visit.ledger.enrol(person, line, roles=new.roles, name=new.name.strip() or None)
    say = (
        f"An admin must now sign request {asked['request']['id'][:8]}. Tell them that it is yours."
    )
    return [] if visit.person else [Instruction(say=say)]


def _for_the_file(visit: Visit, policy: Policy, person: str, line: str) -> list[Instruction]:
    key = person if re.fullmatch(r"[A-Za-z0-9_-]+", person) else _toml(person)
    table, entry = f"[approvers.{key}]", f"passkeys = [{_toml(line)}]"
    # A stranger is not told who is in the policy.
    known = policy.as_written.approvers.get(person) if visit.may_read else None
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
    steps[0].say = f"Send this to the policy's owner. {_PROOF} {steps[0].say}"
    return steps


def _toml(text: str | None) -> str:
    return json.dumps(text, ensure_ascii=False)
