import os
from pathlib import Path

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


@pytest.fixture(autouse=True)
def own_tuning_cache(monkeypatch, prefix):
    """One for all these tests and their runs, since the glue is slow to compile."""
    monkeypatch.setenv("MESHMUL_CACHE_DIR", str(Path(prefix, "test-cache")))
