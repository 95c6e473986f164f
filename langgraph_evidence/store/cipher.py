"""Encryption at rest, through the cipher of LangGraph's `EncryptedSerializer`."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.encode import Typed, Value


class NeedsKey(EvidenceError):
    """The content is encrypted, and the key is absent or wrong."""


class Cipher:
    """Changes nothing if the serializer does not encrypt."""

    def __init__(self, serde: Any = None) -> None:
        self._cipher = getattr(serde, "cipher", None)
        self.active = self._cipher is not None

    def _decrypt(self, name: str, data: bytes) -> bytes:
        if self._cipher is None:
            raise NeedsKey(
                "this record is encrypted; pass the application's serializer as serde=, "
                "or set LANGGRAPH_AES_KEY"
            )
        try:
            return bytes(self._cipher.decrypt(name, data))
        except Exception as error:
            raise NeedsKey("cannot decrypt: the key is wrong, or the data was changed") from error

    def hide(self, text: str) -> str:
        if self._cipher is None:
            return text
        name, data = self._cipher.encrypt(text.encode())
        return f"{name}:{b64encode(data).decode()}"

    def reveal(self, text: str) -> str:
        name, _, data = text.rpartition(":")
        return self._decrypt(name, b64decode(data)).decode()

    def hide_value(self, value: Value) -> Value:
        """An encrypted value has its salt inside its body."""
        return Value(value.digest, "", self.hide(value.salt + value.body)) if self.active else value

    def reveal_value(self, value: Value) -> Value:
        if value.salt:
            return value
        text = self.reveal(value.body)
        return Value(value.digest, text[:32], text[32:])

    def hide_typed(self, typed: Typed) -> Typed:
        if self._cipher is None:
            return typed
        name, data = self._cipher.encrypt(typed.data)
        return Typed(f"{typed.type}+{name}", data)

    def reveal_typed(self, kind: str, data: bytes | None) -> Typed:
        inner, plus, name = kind.partition("+")
        if plus and self.active:
            return Typed(inner, self._decrypt(name, bytes(data or b"")))
        return Typed(kind, bytes(data or b""))
