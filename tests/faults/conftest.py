import pytest

from tests.support.fixtures import children, open_live, sink  # noqa: F401
from tests.support.postgres import TemporaryPostgres
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(postgres, postgres_dsn):
    if not isinstance(postgres, TemporaryPostgres):
        pytest.skip("the proxy parses unencrypted traffic, so it needs the temporary server")
    with Proxy(postgres_dsn) as proxy:
        yield proxy
