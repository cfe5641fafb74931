import os

import pytest
import torch

from megatrain_cli.models import hf_patches
from megatrain_cli.plan import default_gpu
from megatrain_cli.setup import planning, run_setup, teacher_pairing
from tests.support.remembering import remembering

_EXECUTIONS = {}
_DECODINGS = {}


def pytest_configure():
    # With a test on each core, more threads would only wait for each other. The variable is for child processes.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    os.environ["USE_HUB_KERNELS"] = "NO"  # for the plain transformers that tests compare with
    hf_patches.hide_fla()  # or on a GPU, it would compute in bf16 or tf32


def pytest_addoption(parser):
    parser.addoption("--write-docs", action="store_true", help="rewrite the families in docs/reference/models.md")


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and every worker must give a test the same name."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEGATRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def whole_gpu():
    """A run caps the allocator for the rest of its process."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(autouse=True)
def unmeasured_rates(monkeypatch):
    """Measuring would add seconds to each run on a GPU. A run in a process of its own still measures."""
    monkeypatch.setattr(planning, "measure_rates", lambda _, dtype, *_rest: default_gpu.RATES[dtype.itemsize])


@pytest.fixture(autouse=True)
def remembered_self_check(monkeypatch):
    """A test that plants a fault for the self-check to find must call it directly, or run the command."""
    for module in (run_setup, teacher_pairing):
        monkeypatch.setattr(module, "choose_execution", remembering(module.choose_execution, _EXECUTIONS))
    monkeypatch.setattr(run_setup, "choose_decoding", remembering(run_setup.choose_decoding, _DECODINGS))
