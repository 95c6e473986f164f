"""Throwaway approver keys, and a policy that enrols them."""

from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

RULES = """
[[rules]]
name = "small-refund"
action = "refund"
when = { amount = { gt = 0, lte = 50 } }
band = "act"

[[rules]]
name = "huge-refund"
action = "refund"
when = { amount = { gte = 10000 } }
band = "halt"
roles = ["finance"]
quorum = 2

[[rules]]
name = "large-refund"
action = "refund"
band = "halt"
roles = ["finance"]

[[rules]]
name = "payment"
action = "pay*"
band = "halt"
roles = ["finance"]

[[rules]]
name = "notice"
action = "notify"
band = "review"
roles = ["support"]
"""


@dataclass(frozen=True)
class Key:
    """An OpenSSH key pair on disk. It can be passed wherever a path is wanted."""

    path: Path
    public: str

    @classmethod
    def create(cls, path, private=None):
        private = private or Ed25519PrivateKey.generate()
        public = private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
        path.touch(mode=0o600)
        path.write_bytes(private.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        Path(f"{path}.pub").write_text(public + "\n")
        return cls(path, public)

    def __fspath__(self):
        return str(self.path)


class Keys:
    """`lead` and `lead_spare` are one person's; `stranger` is in no policy."""

    def __init__(self, directory):
        self.lead = Key.create(directory / "lead")
        self.lead_spare = Key.create(directory / "lead_spare")
        self.deputy = Key.create(directory / "deputy")
        self.support = Key.create(directory / "support")
        self.stranger = Key.create(directory / "stranger")

    def policy_text(self, rules=RULES):
        return f"""personal = ["email", "iban"]

[approvers.finance-lead]
name = "Finance lead"
roles = ["finance"]
keys = ["{self.lead.public}", "{self.lead_spare.public}"]

[approvers.finance-deputy]
name = "Finance deputy"
roles = ["finance"]
keys = ["{self.deputy.public}"]

[approvers.support-lead]
name = "Support lead"
roles = ["support"]
keys = ["{self.support.public}"]
{rules}"""
