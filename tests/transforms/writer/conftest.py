import pytest

from packmix.transforms.writer import held, packer

from .support import job_for


@pytest.fixture
def job(tmp_path):
    return job_for(tmp_path)


@pytest.fixture
def small(monkeypatch):
    """Fits on about 130 texts, and ends a segment after about 200."""
    monkeypatch.setattr(held, "HELD_BYTES", 100_000)
    monkeypatch.setattr(packer, "PACKED_BYTES", 60_000)
    monkeypatch.setattr(packer, "BATCH_BYTES", 10_000)
