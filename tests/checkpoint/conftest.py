import pytest

from halfops.checkpoint import _command, _tensors


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda line: (_command.main(line.split()), *capsys.readouterr())


@pytest.fixture(params=[64, 1024, _tensors.PIECE], ids="pieces_of_{}".format)
def piece(request, monkeypatch):
    """Pieces that cut rows, that cut blocks of rows, and that hold whole tensors."""
    monkeypatch.setattr(_tensors, "PIECE", request.param)
