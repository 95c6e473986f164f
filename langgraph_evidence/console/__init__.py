"""The web console: approvers sign with a passkey, and reviewers read the record."""

from langgraph_evidence.errors import EvidenceError

try:
    from langgraph_evidence.console.app import create_app
    from langgraph_evidence.console.oidc import OIDC
except ModuleNotFoundError as error:
    raise EvidenceError(
        f"the console needs {error.name}; install the extra langgraph-evidence[console]"
    ) from error

__all__ = ["OIDC", "create_app"]
