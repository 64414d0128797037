import pytest

from mhc.conftest import _leaves_the_gpu_healthy  # noqa: F401

pytest.register_assert_rewrite(f"{__package__}.checks")
