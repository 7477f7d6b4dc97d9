import pytest
import torch

from kernel_loader.op_builder.isa import supported_isas


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        isas = [""] if metafunc.config.getoption("--target") else supported_isas()
        metafunc.parametrize("isa", isas, indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_ISA", request.param)


@pytest.fixture(autouse=True)
def seeded_and_threads_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
