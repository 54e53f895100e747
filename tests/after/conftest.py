from functools import partial

import pytest
from trained import trained


@pytest.fixture(scope="session")
def run_of(tmp_path_factory):
    return partial(trained, tmp_path_factory.mktemp("trained"))
