"""Reading the console's pages without a browser."""

import html
import re

import pytest

both_databases = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


def words(answer, status=200):
    assert answer.status_code == status, answer.text
    text = re.sub(r"</?(span|b|bdi|a|time)\b[^>]*>", "", answer.text.partition("<main")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def requests_in(answer):
    return re.findall(r'href="/requests/(\w+)"', answer.text)


def link(answer, rel):
    return html.unescape(re.search(rf'href="([^"]*)" rel="{rel}"', answer.text)[1])
