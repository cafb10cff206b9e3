import pytest
from servers import GCS, S3, Hub, Web

from tfbridge.storage import remote


@pytest.fixture(scope="module")
def running():
    with Web() as web, S3() as s3, GCS() as gcs, Hub() as hub:
        yield {"web": web, "s3": s3, "gcs": gcs, "hub": hub}


@pytest.fixture
def fresh(running, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # its endpoint is ours
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(remote, "whole_files", {})
    for server in running.values():
        server.reset()
