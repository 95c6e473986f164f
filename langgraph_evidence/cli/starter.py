"""The policy that `init` writes."""

from __future__ import annotations

import json

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.sshsig import SshKey
from langgraph_evidence.cli import files
from langgraph_evidence.errors import EvidenceError

MAX_KEY_BYTES = 65_536

_STARTER = """\
# Who may sign, and which actions need a signature. Give it to an evidence saver:
#   policy=Policy.from_file("policy.toml")

# Values under these keys are stored apart, at any depth, so that they can be erased alone.
personal = ["email"]

# One table for each person. The id is logged for good, so prefer a role to a name.
[approvers.{approver}]
roles = ["approver"]
keys = ["{key}"]

# The first matching rule wins. If none matches, the action is denied. The bands:
#   act     goes on, and the rule is recorded
#   review  goes on, and a person signs afterwards
#   halt    waits for signatures
#   deny    refuses

# For example, to let small refunds through:
# [[rules]]
# name = "small-refund"
# action = "refund"                         # the gate's or the tool's name; globs are allowed
# when = {{ amount = {{ gt = 0, lte = 50 }} }}  # eq, ne, lt, lte, gt, gte, in
# band = "act"

[[rules]]
name = "ask-a-person"
action = "*"
band = "halt"
roles = ["approver"]
quorum = 1                                  # how many different people must approve
# expires = "24h"                           # after that, the gate asks again
# on_expiry = "deny"                        # or it tells the node "expired" instead
"""


def policy_text(approver: str, key_file: str) -> str:
    bare = approver.isascii() and approver.replace("-", "").replace("_", "").isalnum()
    name = approver if bare else json.dumps(approver, ensure_ascii=False)
    text = _STARTER.format(approver=name, key=_public_key(key_file))
    Policy.from_text(text)  # Never write what would not load.
    return text


def _public_key(path: str) -> str:
    """The key without its comment, which is often an email address."""
    if "PRIVATE KEY" in path or " AAAA" in path:
        raise EvidenceError("give the path of the key's .pub file, not the key itself")
    text = files.read(path, "public key", MAX_KEY_BYTES).decode("utf-8-sig", "replace")
    if "PRIVATE KEY" in text or "PuTTY-User-Key-File" in text:
        raise EvidenceError(
            f"{path} is a private key, which stays with its holder; give its .pub file, "
            "or make that with `ssh-keygen -y -f KEY`"
        )
    if "\0" in text:
        raise EvidenceError(f"{path} is not UTF-8 text; save it as UTF-8")
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    try:
        key = SshKey.parse(lines[0] if lines else "")
    except ValueError as error:
        raise EvidenceError(f"{path}: {error}") from None
    if len(lines) > 1:
        raise EvidenceError(f"{path} has {len(lines)} lines; give a file with just one key")
    return key.line
