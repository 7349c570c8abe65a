from urllib.parse import urlencode

import pytest

from tests.web.dashboard.pages import Page


@pytest.fixture
def get(server):
    return lambda path, **query: Page(server.http_address, f"{path}?{urlencode(query)}")
