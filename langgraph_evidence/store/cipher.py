"""Encryption at rest, through the cipher of LangGraph's `EncryptedSerializer`."""

from __future__ import annotations

import os
from base64 import b64decode, b64encode
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.encode import Typed, Value


class NeedsKey(EvidenceError):
    """The content is encrypted, and the key is absent or wrong."""


NO_KEY = (
    "this record is encrypted; pass the application's serializer as serde=, "
    "or set LANGGRAPH_AES_KEY"
)
WRONG_KEY = "cannot decrypt: the key is wrong, or the data was changed"


class Cipher:
    """Encrypts (`hide`) and decrypts (`reveal`). Encrypts only if the serializer does."""

    def __init__(self, serde: Any = None, encrypts: bool = True) -> None:
        self._serde, self._cipher = serde, getattr(serde, "cipher", None)
        self.active = self._cipher is not None
        self.encrypts = self.active and encrypts
        """A ledger's cipher encrypts only in a thread that is encrypted already. The application
        alone decides to encrypt, because it must be able to read what is written."""

    def writes_plus_in_clear(self) -> bool:
        """LangGraph's types for encrypted bytes have a `+`. Another serializer's may too."""
        return not self.active and self._serde is not None and "+" in self._serde.dumps_typed({})[0]

    def encrypting(self) -> Cipher:
        return self if self.encrypts else Cipher(self._serde)

    def _decrypt(self, name: str, data: bytes) -> bytes:
        if self._cipher is None:
            raise NeedsKey(NO_KEY)
        try:
            return bytes(self._cipher.decrypt(name, data))
        except Exception as error:
            raise NeedsKey(WRONG_KEY) from error

    def hide(self, text: str) -> str:
        if self._cipher is None or not self.encrypts:
            return text
        name, data = self._cipher.encrypt(text.encode())
        return f"{name}:{b64encode(data).decode()}"

    def reveal(self, text: str) -> str:
        name, _, data = text.rpartition(":")
        return self._decrypt(name, b64decode(data)).decode()

    def hide_value(self, value: Value) -> Value:
        """An encrypted value has its salt inside its body."""
        if not self.encrypts:
            return value
        return Value(value.digest, "", self.hide(value.salt + value.body))

    def reveal_value(self, value: Value) -> Value:
        if value.salt:
            return value
        text = self.reveal(value.body)
        return Value(value.digest, text[:32], text[32:])

    def stands_in(self, value: Value) -> bool:
        """Whether a value is an export's stand-in. In a database, none can pose as one."""
        return False

    def hide_typed(self, typed: Typed) -> Typed:
        if self._cipher is None or not self.encrypts:
            return typed
        name, data = self._cipher.encrypt(typed.data)
        return Typed(f"{typed.type}+{name}", data)

    def reveal_typed(self, kind: str, data: bytes | None) -> Typed:
        inner, plus, name = kind.partition("+")
        if plus and self.active:
            return Typed(inner, self._decrypt(name, bytes(data or b"")))
        return Typed(kind, bytes(data or b""))


def serde_from_environment() -> Any:
    """LangGraph's own encrypting serializer, if its key is set."""
    if not os.environ.get("LANGGRAPH_AES_KEY"):
        return None
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    try:
        return EncryptedSerializer.from_pycryptodome_aes()
    except (ImportError, ValueError) as error:
        raise EvidenceError(f"cannot use LANGGRAPH_AES_KEY: {error}") from None
