"""For the reviewers' pages: a visitor who may see only some scopes, and what a list shows."""

import csv
import html
import io
import re

from tests.support.office import client_of


def visitor(db, policy_file, allows=None, **options):
    """A signed-in client. `allows` takes a scope; without it, the visitor sees everything."""
    if allows:
        options |= {"can_see": lambda _, scope: allows(scope), "authenticate": lambda _: "reader"}
    return client_of(db, policy_file, **options)


def threads_in(answer):
    found = re.findall(r'<th scope="row">\s*<a [^>]*>(?:<bdi>)?([^<]*)', answer.text)
    return [*map(html.unescape, found)]


def lines_in(download):
    assert download.status_code == 200, download.text
    return list(csv.DictReader(io.StringIO(download.content.decode("utf-8-sig"), newline="")))
