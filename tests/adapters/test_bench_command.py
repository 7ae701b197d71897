"""`python -m eigenfit bench`."""

import json
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np
import pytest

from eigenfit.__main__ import main
from eigenfit._bench import cases, command, problems
from eigenfit._bench.results import comparison
from eigenfit._engine.backend import HOST
from tests.libraries import assert_close, need, need_cupy

SMALL = ["--quick", "--dtype", "float64", "--max-order", "420"]

pytestmark = pytest.mark.slow


def bench(folder, *arguments):
    """As if matplotlib were not installed, which also saves drawing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        main(["bench", "--out", str(folder), *arguments])


def results(folder, name="results.json"):
    saved = json.loads((folder / name).read_text(encoding="utf-8"))
    return saved, [race["extra_info"] for race in saved["benchmarks"]]


def test_it_needs_no_pytest_and_names_the_hardware(tmp_path):
    need("matplotlib")
    script = "import sys; sys.modules['pytest'] = None; import eigenfit.__main__ as m; m.main()"
    line = [sys.executable, "-c", script, "bench", "--quick", "--backend", "numpy"]
    printed = subprocess.check_output([*line, "--out", tmp_path], text=True, encoding="utf-8")
    saved, races = results(tmp_path)
    assert f"[{len(races)}/{len(races)}]" in printed
    assert printed.count(saved["machine_info"]["hardware"]) == 2
    assert {race["dtype"] for race in races} == {"float64", "float32"}
    assert {"top 10, Spellman-like", "all components, full rank"} < {race["work"] for race in races}
    assert not any(race["contestants"]["eigenfit"]["wrong"] for race in races)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_gpu_goes_first_and_races_cuml(tmp_path, monkeypatch, capsys):
    cupy = need_cupy()

    def of_host(estimator):
        def fit(*arrays):
            model = estimator.fit(*(array.get() for array in arrays))
            names = {"coef_", "explained_variance_", "components_"} & vars(model).keys()
            return SimpleNamespace(**{name: cupy.asarray(getattr(model, name)) for name in names})

        return SimpleNamespace(fit=fit)

    cuml = module_from_spec(ModuleSpec("cuml", None))
    cuml.PCA = lambda **options: of_host(need("sklearn.decomposition").PCA(**options))
    cuml.LinearRegression = lambda: of_host(need("sklearn.linear_model").LinearRegression())
    monkeypatch.setitem(sys.modules, "cuml", cuml)
    bench(tmp_path, *SMALL, "--backend", "numpy,cupy")
    saved, races = results(tmp_path)
    assert [race["backend"] for race in races] == ["cupy"] * 10 + ["numpy"] * 10
    assert ["cuML" in race["contestants"] for race in races] == [True] * 4 + [False] * 16
    assert saved["machine_info"]["hardware"].count(", ") >= 1
    printed = capsys.readouterr().out
    assert "kernels for cupy" in printed
    assert "cuML is right" in printed
    assert "× as" not in printed


def test_jax_goes_last(monkeypatch):
    need("jax"), need("torch")
    monkeypatch.setattr("eigenfit._engine.backend._jax.JaxBackend.accelerator", True)
    monkeypatch.setattr("eigenfit._engine.backend._jax.JaxBackend.enable_float64", lambda _: None)
    assert [backend.name for backend in command._backends(["jax", "torch"])] == ["torch", "jax"]


def test_a_ratio_names_the_faster_first():
    times = {"eigenfit": 2.0, "slow": 6.0, "fast": 1.0}
    everyone = {name: {"median": time, "wrong": False, "error": 0} for name, time in times.items()}
    words = comparison({"contestants": everyone, "quick": False, "notes": {}})
    assert words == "eigenfit is 3× as fast as slow; fast is 2× as fast as eigenfit"


def test_an_interrupted_run_keeps_its_results_and_the_next_leaves_them(tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(cases, "every_component", interrupt)
    for name in ("results.json", "results-2.json"):
        with pytest.raises(SystemExit, match="130"):
            bench(tmp_path, *SMALL, "--backend", "numpy")
        assert len(results(tmp_path, name)[1]) == 7


def test_what_does_not_fit_is_skipped(tmp_path, monkeypatch, capsys):
    def exhausted(*args):
        raise MemoryError

    monkeypatch.setattr(type(HOST), "memory", lambda _: 12 * 10**6)
    monkeypatch.setattr(cases, "forming", exhausted)
    bench(tmp_path, "--quick", "--dtype", "float64", "--backend", "numpy")
    saved, races = results(tmp_path)
    assert {race["variables"] for race in races} == {None, 420}
    assert [left["variables"] for left in saved["left_out"]] == [420] + [600] * 6
    assert "skipped: it needs 0.0173 GB" in capsys.readouterr().out


def test_a_wrong_answer_or_a_failure_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cases, "covariance", lambda x: np.cov(x.T, ddof=0))
    monkeypatch.setattr(cases, "pca", None)
    with pytest.raises(SystemExit, match="failed or gave a wrong answer"):
        bench(tmp_path, *SMALL, "--backend", "numpy")
    printed = capsys.readouterr().out
    assert printed.count("WRONG") == 2
    assert "FAILED: TypeError" in printed
    assert len(results(tmp_path)[1]) == 8


@pytest.mark.parametrize(
    "arguments", [["--backend", "numpy,cuda"], ["--dtype", "float16"], ["--max-order", "3"]]
)
def test_bad_options(tmp_path, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, *arguments)
    assert ("Choose from" if "order" not in arguments[0] else "at least") in capsys.readouterr().err


@pytest.mark.parametrize("full_rank", [False, True])
def test_the_references(full_rank):
    known = problems.Covariance.of(problems.factor_data(30, 200), full_rank)
    values = np.linalg.eigvalsh(known.matrix("float64"))[::-1]
    assert (values > 1e-9).sum() == (200 if full_rank else 29)
    assert_close(known.top_eigenvalues(10), values[:10])
    assert_close(known.power_sums(), [values.sum(), values @ values])
