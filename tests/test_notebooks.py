"""Each notebook runs in a real kernel, and shows what its text says that it shows."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.programs import REPOSITORY

NOTEBOOKS = sorted(REPOSITORY.glob("notebooks/*.ipynb"))
SHOWN = {
    "1": [
        "['Hi.',",
        "'It is on its way.']",
        "What happened before is not recorded",
        "Tool order_status returned",
        "Total: 0.001 USD",
        "\nTrue\n8\n",
    ],
    "2": [
        "'status': 'paid'",
        "<h4>Request ",
        "not_a_receipt",
        "(400 -> 4000)",
        "already_used",
        "[20, 400]",
        "was approved by finance-lead",
        "per order, which stands at 1 of 1",
        "[20, 400, 5]",
    ],
    "3": [
        "\nTrue\n",
        "Inferred, not recorded",
        "The desk, which cost 400, came broken.",
        "State was edited by night-shift",
        ">- amount</th>",
        "{'amount': 400}",
        "Branch 2 starts from",
    ],
    "4": [
        "the reply of row",
        "The decisions are the same (1 compared)",
        "and is now &quot;Be generous.",
        "<h4>Failed",
        "action.amount was 40, and is now 45",
        "and is now halt",
        "'application': {'then': ['1.0'], 'now': 'unknown'}",
        "([40], True)",
    ],
}


def shown(output):
    data = output.get("data", {})
    return (data.get("text/html") or data.get("text/plain") or output["text"]).strip()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_story_in_order(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit it without outputs"
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    text = "".join(f"{shown(output)}\n" for output in outputs)
    assert re.search(".*".join(map(re.escape, SHOWN[path.name[0]])), text, re.DOTALL), text
