"""A request and a policy for tests that need no graph."""

import json

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import PAYLOAD_TYPE, SECTIONS, Header, Request
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record.canonical import new_id, timestamp


def a_payload():
    header = Header(
        id=new_id(),
        log=new_id(),
        thread="t",
        name="refund",
        rule=Match(name="large", action="refund", band="halt", roles=("finance",)),
        created=timestamp(),
        expires=None,
        head="0" * 64,
    )
    request = Request.new(header, dict.fromkeys(SECTIONS) | {"action": {"amount": 400}})
    payload = {
        "type": PAYLOAD_TYPE,
        "request": request.document(),
        "salts": request.salts,
        "digest": request.digest,
    }
    return json.loads(json.dumps(payload))


def enrolling(line, more=""):
    field = "passkeys" if line.startswith("passkey") else "keys"
    return Policy.from_text(f'[approvers.lead]\n{field} = ["{line.strip()}"]\n{more}')
