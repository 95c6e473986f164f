"""Every example in the README and under docs/ runs. `tests/support/docs.py` says how."""

import re
import sys
from types import ModuleType

import pytest

from langgraph_evidence import EvidenceError
from tests.support import docs
from tests.support.programs import REPOSITORY, need

MANUAL = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
TYPED = ("dispute.md", "personal-data.md")
START_PAGES = [page for page in MANUAL if page.parent.name == "start" or page.name in TYPED]
PAGES = [
    page
    for page in MANUAL
    if page not in START_PAGES
    and any(block.language in ("python", "toml") for block in docs.blocks(page))
]


@pytest.fixture
def run_page(request, keys, tmp_path, monkeypatch):
    def run(page):
        for name in ("home", "project"):
            (tmp_path / name).mkdir()
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        monkeypatch.chdir(tmp_path / "project")
        if any("DATABASE_URL" in block.text and not block.mark for block in docs.blocks(page)):
            monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres_url"))
        # A real module: type hints and the serializer look classes up by its name.
        module = ModuleType("example")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        docs.run(page, vars(module), keys)

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(run_page, page):
    run_page(page)


@pytest.mark.parametrize("page", START_PAGES, ids=lambda page: page.name)
def test_a_start_page_takes_its_reader_to_the_result(page, tmp_path):
    need("ssh-keygen")
    docs.walk(page, tmp_path)


@pytest.mark.parametrize("text", ["$ echo paid 40\npaid 400", "$ echo paid", "$ false"])
def test_a_command_that_fails_or_prints_something_else_fails_its_page(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n{text}\n```")
    with pytest.raises(AssertionError):
        docs.walk(page, tmp_path)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))


def test_every_link_leads_somewhere():
    for page in MANUAL:
        for path, anchor in links(page):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_index_lists_every_page_of_the_reference():
    index = REPOSITORY / "docs" / "reference" / "README.md"
    pages = {page.name for page in index.parent.glob("*.md") if page != index}
    assert pages <= {path for path, _ in links(index)}


def test_the_manual_has_every_page_that_the_code_names():
    for source in REPOSITORY.glob("langgraph_evidence/**/*.py"):
        for path in re.findall(r"docs/[\w/-]+\.\w+", source.read_text("utf-8")):
            assert (REPOSITORY / path).exists(), f"{source.name}: {path}"


def test_the_format_stands_alone_as_it_does_in_an_export():
    assert [path for path, _ in links(REPOSITORY / "docs" / "format.md") if path] == []


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nx = 0\n```\n- item\n\n  ```python\n  1 / x\n  ```", ZeroDivisionError),
        ("```python\nimport asyncio\nawait asyncio.sleep(0)\n1 / 0\n```", ZeroDivisionError),
        ("<!-- test: skip -->\n```python\n1 / 0\n```\n```python\nnowhere\n```", NameError),
        ("<!-- test: skip -->\n```python\nif\n```", SyntaxError),
        ("```python\nprint(1)\n```\n<!-- test: output -->\n```text\n2\n```", AssertionError),
        ("```toml\n# policy.toml\nrulez = []\n```", EvidenceError),
    ],
)
def test_a_broken_example_fails(run_page, tmp_path, text, error):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(error):
        run_page(page)
