import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
for threads in ("OPENBLAS_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"):  # the tests already run side by side
    os.environ.setdefault(threads, "1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Verification collects garbage, and walking over pytest's own objects would take a third of a test's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "fixed.onnx"


@pytest.fixture
def config(tmp_path):
    from support import write_configuration  # it loads onnxruntime, which must see the environment above

    return write_configuration(tmp_path / "config")


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The tiny Llama, fixed with no flags."""
    from support import LLAMA

    import onnx_cachefix

    path = tmp_path_factory.mktemp("llama") / "fixed.onnx"
    onnx_cachefix.fix(LLAMA.model, path, verify=False)
    return path
