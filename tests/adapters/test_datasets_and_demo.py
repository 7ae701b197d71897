import functools
import hashlib
import http.server
import sys
import threading

import numpy as np
import pytest

import eigenfit as ef
from eigenfit import datasets
from eigenfit.__main__ import main
from tests.libraries import jax_precision, need

PICTURES = ["fit.png", "principal_axes.png", "residuals.png", "scree.png"]


def test_real_files(penguins, spellman, data_folder):
    assert (len(penguins.vo2), len(set(penguins.bird))) == (307, 24)
    assert (spellman.expression.shape, spellman.time[0], spellman.genes[0]) == (
        (23, 4381),
        40,
        "YAL001C",
    )
    for name, checksum in datasets.SHA256.items():
        assert hashlib.sha256((data_folder / name).read_bytes()).hexdigest() == checksum


def test_the_simulator_is_seeded_and_like_spellman():
    table = datasets.simulate_spellman()
    assert np.array_equal(table.expression, datasets.simulate_spellman().expression)
    assert not np.array_equal(table.expression, datasets.simulate_spellman(seed=1).expression)
    assert 0.7 < ef.pca(table.expression, 10).explained_variance_ratio.sum() < 0.95
    assert datasets.simulate_spellman(500, 7).expression.shape == (500, 7)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on a loopback server, which stands in for the download site."""
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(datasets, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(need("pooch"), "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("EIGENFIT_DATA", raising=False)
        yield folder
        server.shutdown()


def test_downloading(served, monkeypatch):
    content, file = b'"time","A","B"\n10,1,2\n20,3,5\n', served / "Spellman.csv"
    monkeypatch.setitem(datasets.SHA256, file.name, hashlib.sha256(content).hexdigest())
    with pytest.raises(FileNotFoundError, match="EIGENFIT_DATA.*download=True"):
        datasets.load_spellman()
    file.write_bytes(content + b"30,0,0\n")
    with pytest.raises(ValueError, match="SHA256"):
        datasets.load_spellman(download=True)
    file.write_bytes(content)
    assert datasets.load_spellman(download=True).expression.tolist() == [[1, 2], [3, 5]]
    file.unlink()
    assert datasets.load_spellman(download=True).genes == ("A", "B")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_failed_download_ends_the_demo_with_a_message(served, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)404.*without --download"):
        main(["--download", "--out", str(tmp_path)])


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_demo(data_folder, tmp_path, capsys, backend):
    need(backend)
    with jax_precision(False):
        main(["--backend", backend, "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "slope 0.18035385335380" in printed
    assert printed.count("0.86113596544924") == 2
    assert "(0.21108218, 0.97746832), slope 4.630748" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == PICTURES


def test_demo_without_data(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("EIGENFIT_DATA", raising=False)
    main(["--out", str(tmp_path / "new")])
    printed = capsys.readouterr().out
    assert "simulated" in printed
    assert "slope 3.291094" in printed
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == PICTURES
    with pytest.raises(SystemExit, match="Choose from"):
        main(["--backend", "abacus"])


def test_demo_without_matplotlib(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("EIGENFIT_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    main(["--out", str(tmp_path / "new")])
    printed = capsys.readouterr().out
    assert "slope 3.291094" in printed
    assert "pip install matplotlib" in printed
    assert not (tmp_path / "new").exists()
