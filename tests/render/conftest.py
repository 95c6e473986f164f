from tests.support.office import kind, office  # noqa: F401
