import pytest
import torch

import toolkit as tk
from tests.accuracy.support import peak


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def peak_report():
    return tk.accuracy(*peak(), target="h100")
