import pytest

from sennit import pack
from sennit.cli import main


@pytest.fixture(autouse=True)
def own_settings(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SENNIT_PATH", raising=False)
        patch.delenv("SENNIT_LOG_MISSES", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
        patch.chdir(tmp_path)
        pack.reload()  # or launches would keep the pack that SENNIT_PATH named
        yield patch
    pack.reload()


@pytest.fixture
def sennit(capfd):
    """Runs a command, and returns its status and all that it printed."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capfd.readouterr())

    return run
