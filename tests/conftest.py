import pytest
import torch
from hypothesis import settings

import torchwfa

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiger_data():
    return torchwfa.sample(torchwfa.tiger(), 20_000, seed=0)


@pytest.fixture(scope="session")
def tiger_agent():
    return torchwfa.solve(torchwfa.tiger())
