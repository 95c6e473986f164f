import sys

import pytest

from langgraph_evidence.verify import standalone as verifier


@pytest.fixture
def main(monkeypatch, capsys):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["verify.py", *map(str, arguments)])
        try:
            code = verifier.main()
        except SystemExit as stopped:
            code = stopped.code
        return code, "".join(capsys.readouterr())

    return main
