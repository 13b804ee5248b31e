from tests.support.fixtures import children, open_email, open_live, sink  # noqa: F401
