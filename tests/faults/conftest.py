import pytest

from tests.faults.stage import Stage


@pytest.fixture
def stage(cluster):
    return Stage(cluster)
