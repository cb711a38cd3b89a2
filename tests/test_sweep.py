"""Sweeps, against enumeration."""

import csv
import functools

import numpy as np
import pytest

import dfgpu
from dfgpu import DfgpuError, sweep
from dfgpu.jobs import sweeping
from tests.oracles.enumeration import boltzmann
from tests.test_stream import contents

GLASSES = functools.partial(dfgpu.lattice, (2, 3), couplings="gaussian", fields="uniform")
BETAS = [0.0, 0.5, 2.0]


def truth(models):
    """ln Z, the mean energy and the specific heat, each (models, betas)."""

    def cell(model, beta):
        law = boltzmann(model, beta)
        mean = law.probs @ law.energies
        return law.log_z, mean, beta**2 * law.probs @ (law.energies - mean) ** 2

    return np.moveaxis([[cell(model, beta) for beta in BETAS] for model in models], 2, 0)


def assert_exact(done, models):
    found = [done.log_z, done.mean_energy, done.specific_heat]
    np.testing.assert_allclose(found, truth(models), atol=1e-9)
    assert done.exact.all() and not done.log_z_error.any() and not done.mean_energy_error.any()


@pytest.fixture
def batches(monkeypatch):
    """The number of members in each solve."""
    sizes, solve = [], sweeping.solve_planned
    monkeypatch.setattr(
        sweeping, "solve_planned", lambda p, *rest: sizes.append(p.members) or solve(p, *rest)
    )
    return sizes


def test_realisations_are_one_batch_and_averaged(backend, batches):
    done = sweep(GLASSES, BETAS, realisations=4, seed=10, backend=backend, n=200)
    models = [GLASSES(seed=k) for k in range(10, 14)]
    assert_exact(done, models)
    assert batches == [12] and done.labels == (10, 11, 12, 13)
    lowest = [boltzmann(model).energies.min() for model in models]
    np.testing.assert_allclose(done.min_energy[:, -1], lowest)
    for row, log_z in zip(done.averages(), truth(models)[0].T, strict=True):
        assert row["log_z"] == pytest.approx(log_z.mean())
        assert row["log_z_error"] == pytest.approx(log_z.std(ddof=1) / 2)


def test_files_and_models_are_batched_by_graph_and_averaged_by_size(tmp_path, batches):
    models = [GLASSES(seed=0), dfgpu.potts((2, 2)), GLASSES(seed=1)]
    dfgpu.save(models[2], tmp_path / "last.npz")
    done = sweep({"=1+1": models[0], "potts": models[1], "c": tmp_path / "last.npz"}, BETAS, n=0)
    assert_exact(done, models)
    assert batches == [6, 3] and np.isnan(done.min_energy).all()
    assert [(row["variables"], row["models"]) for row in done.averages()[::3]] == [(4, 1), (6, 2)]
    done.save(tmp_path / "table.csv")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert rows[0]["model"] == "'=1+1" and [float(r["log_z"]) for r in rows] == list(
        done.log_z.flat
    )
    assert len((tmp_path / "table.averages.csv").read_text().splitlines()) == 7
    with pytest.raises(DfgpuError, match="already exists"):
        done.save(tmp_path / "table.csv")


@pytest.mark.parametrize("method", ["metropolis", "importance"])
def test_sampled_energies_have_true_error_bars(method):
    done = sweep(GLASSES, BETAS, realisations=2, method=method, n=2000)
    log_z, energy, heat = truth([GLASSES(seed=k) for k in range(2)])
    assert done.exact.all() == (method == "metropolis") and (done.method == method).all()
    assert (np.abs(done.log_z - log_z) < 5 * done.log_z_error + 1e-9).all()
    assert 0.1 < np.mean(((done.mean_energy - energy) / done.mean_energy_error) ** 2) < 4
    assert done.specific_heat.sum() == pytest.approx(heat.sum(), rel=0.05)


def test_a_batch_too_large_for_the_budget_is_split(batches):
    model, betas = dfgpu.chain(12, couplings="gaussian"), np.linspace(0, 1, 4)
    budget = 1.5 * dfgpu.plan(model, method="metropolis").memory
    done = sweep(model, betas, method="metropolis", memory=budget, n=10)
    assert max(batches) < 4
    np.testing.assert_allclose(done.log_z[0], [boltzmann(model, beta).log_z for beta in betas])


def test_a_stored_sweep_resumes_extends_and_refuses_other_models(tmp_path, monkeypatch, batches):
    monkeypatch.setattr(sweeping, "_MOST_CELLS_PER_TASK", 4)
    run = functools.partial(sweep, betas=BETAS, path=tmp_path / "sweep.zarr", n=10)

    def interrupt(task, share):
        if share:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="same command"):
        run(GLASSES, realisations=3, progress=interrupt)
    batches.clear()
    run(GLASSES, realisations=3)
    longer = run(GLASSES, realisations=5)
    assert run(GLASSES, realisations=2).table() == longer.table()[:6]
    assert batches == [4, 1, 4, 3]
    assert longer.table() == sweep(GLASSES, BETAS, realisations=5, n=10).table()
    before = contents(tmp_path, times=True)
    with pytest.raises(DfgpuError, match="another job.*model 1"):
        run([GLASSES(seed=0), GLASSES(seed=2)])
    with pytest.raises(DfgpuError, match="another job.*n 10, not 11"):
        run(GLASSES, realisations=5, n=11)
    with pytest.raises(DfgpuError, match="dfgpu sweep"):
        dfgpu.open_samples(tmp_path / "sweep.zarr")
    assert contents(tmp_path, times=True) == before


@pytest.mark.parametrize(
    "models, options, named",
    [
        ([], {}, "empty"),
        ([3], {}, "model 0 must"),
        (GLASSES, {}, "realisations"),
        (GLASSES, {"realisations": 10**12}, "limit"),
        ("no-such-file.npz", {}, "no-such-file"),
        (GLASSES(), {"betas": []}, "betas"),
        (GLASSES(), {"method": "metropolis", "n": 0}, "raise n"),
        ({"a": GLASSES(), "b": dfgpu.FactorGraph([2], [([0], [0, 0])])}, {}, "model 'b' at beta"),
    ],
)
def test_bad_input_is_named(models, options, named):
    with pytest.raises(DfgpuError, match=named):
        sweep(models, **{"betas": BETAS} | options)
