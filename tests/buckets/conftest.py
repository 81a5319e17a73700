import os

import pytest
from proxy import Proxy
from seaweed import endpoint

from treadle.storage import failures


@pytest.fixture
def proxy(bucket, monkeypatch):
    monkeypatch.setattr(failures, "_retries", failures._Retries())
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, endpoint(proxy.url):
        yield proxy
