"""Which runs of a test are left to `--all-modes`. docs/checking.md lists them for the reader."""

import pytest

all_modes_only = pytest.mark.all_modes_only
"""For a `pytest.param` that runs the same code as another one."""
one_case_on_other_savers = pytest.mark.one_case_on_other_savers
"""For a test whose cases differ in nothing that a saver sees to. Its first saver runs them all."""


def usual(items):
    """The items that run without `--all-modes`."""
    firsts = {}
    for item in items:
        if item.get_closest_marker(all_modes_only.name):
            continue
        if item.get_closest_marker(one_case_on_other_savers.name):
            given = dict(item.callspec.params)
            kind = given.pop("kind" if "kind" in given else "db")
            case = [*map(id, given.values())]  # The values need not be comparable.
            first_kind, first_case = firsts.setdefault((item.path, item.originalname), (kind, case))
            if kind != first_kind and case != first_case:
                continue
        yield item
