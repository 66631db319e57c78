import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests in tests/full")


def pytest_ignore_collect(collection_path, config):
    # Modules in tests/full import frameworks, which the core environment lacks.
    if collection_path == Path(__file__).parent / "full" and not config.getoption("--all"):
        return True
    return None


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets and golden files."""
    folder = os.environ.get("PACKMIX_TEST_DATA")
    if not folder:
        pytest.skip("set PACKMIX_TEST_DATA to the folder of real datasets and golden files")
    return Path(folder).resolve()
