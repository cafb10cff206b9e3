import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")  # its gRPC would go to Google
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# Tests give workers local functions. Those of the other start methods ask for them.
multiprocessing.set_start_method("fork", force=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TFBRIDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty index cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TFBRIDGE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    tensorflow.config.set_visible_devices([], "GPU")
    return tensorflow


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("TFBRIDGE_CORPUS"):
        pytest.skip("TFBRIDGE_CORPUS does not name a folder of real files")
    return Path(os.environ["TFBRIDGE_CORPUS"])
