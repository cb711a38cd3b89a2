import numpy as np
import pytest
import scipy.sparse

import dfgpu
from dfgpu import DfgpuError, FactorGraph, Ising, Qubo
from tests.oracles.enumeration import states_and_energies

UPPER = np.array([[0, 2.0, 0], [0, 0, -3.0], [0, 0, 0]])


@pytest.mark.parametrize(
    "couplings",
    [
        UPPER,
        UPPER.T,
        UPPER + UPPER.T,
        UPPER.tolist(),
        scipy.sparse.csr_array(UPPER + UPPER.T),
        scipy.sparse.coo_matrix(UPPER.T),
        {(0, 1): 2, (2, 1): -3},
        {(0, 1): 2, (1, 0): 2, (2, 1): -3},
    ],
)
def test_a_pair_counts_once_however_it_is_given(couplings):
    model = Ising([0.5, 0, 0], couplings, offset=1.0)
    assert model.J == {(0, 1): 2.0, (1, 2): -3.0}
    assert model.energies([1, 1, -1]) == 1.0 - 0.5 - 2.0 - 3.0


def test_labels_keep_their_order_of_appearance_and_integers_ascend():
    assert Ising({"b": 1}, {("c", "a"): 1}).variables == ("b", "c", "a")
    assert Ising({7: 1}, {(3, 5): 1}).variables == (3, 5, 7)
    assert Ising({"b": 1}, {}, variables=["a", "b"]).h.tolist() == [0, 1]
    assert Qubo({("x", "x"): 1, ("x", "y"): 2, ("y", "x"): 3}).energies([1, 1]) == 6


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Ising([0, np.nan], {}), r"h\[1\] is nan"),
        (lambda: Ising({}, {("a", "b"): np.inf}), r"J\[\('a', 'b'\)\] is inf"),
        (lambda: Ising([0, 0], [[0, 1], [2, 0]]), "neither symmetric nor triangular"),
        (lambda: Ising(None, [[0, 1, 0], [0, 0, 0], [0, 1, 0]]), "neither symmetric nor"),
        (lambda: Ising(None, {(0, 1): 1, (1, 0): 2}), "two values"),
        (lambda: Ising([0, 0], [[1, 0], [0, 0]]), "to itself"),
        (lambda: Ising([0], UPPER), "1 entries but J is 3 x 3"),
        (lambda: Ising([0, 0], {(0, 2): 1}), "variable 2"),
        (lambda: Ising([1j], {}), "complex"),
        (lambda: Ising([1e308, 1e308], {}), "range of float64"),
        (lambda: Qubo([[1, 2, 3]]), "square"),
        (lambda: FactorGraph([2], [((0,), [1, -1])]), "negative"),
        (lambda: FactorGraph([2, 3], [((0, 1), np.ones((3, 2)))]), r"needs \(2, 3\)"),
        (lambda: FactorGraph([2], [((0, 0), np.ones(4))]), "twice"),
        (lambda: FactorGraph([0], []), "size of variable 0"),
        (lambda: dfgpu.chain(3).energies([0, 1, 1]), "values -1 or 1, not 0"),
        (lambda: dfgpu.lattice((10**6, 10**6)), "limit"),
        (lambda: dfgpu.lattice((3, 3), couplings="normal"), "choose from"),
        (lambda: dfgpu.lattice((8, 8)).log_weights(), "needs"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 5, beta=np.inf), "beta is inf"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 5, beta=1e15), "rounding"),
        (lambda: dfgpu.sample(dfgpu.chain(3), -1), "n must be"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 10**13), "holding"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 5, evidence={0: 0}), "values -1 or 1"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 5, evidence={9: 1}), "no variable 9"),
        (lambda: dfgpu.sample([dfgpu.chain(3)] * 2, 5, beta=[1, 2, 3]), "lengths must agree"),
        (lambda: dfgpu.sample([dfgpu.chain(3), dfgpu.chain(4)], 5), "one graph"),
        (lambda: dfgpu.sample(dfgpu.chain(3), 5, method="growth", chi=3), "no option 'chi'"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises(DfgpuError, match=cause):
        make()


@pytest.mark.parametrize(
    "model",
    [
        dfgpu.lattice((2, 4), couplings="gaussian", fields="uniform"),
        dfgpu.sherrington_kirkpatrick(13, fields="pm"),
        Qubo(np.random.default_rng(0).normal(size=(5, 5)), offset=2.0),
        dfgpu.potts((2, 2), 3, couplings="gaussian", fields="uniform"),
        FactorGraph([2, 3], [((1, 0), [1, 2, 0, 4, 5, 6]), ((), 3.0)]),
    ],
    ids=repr,
)
def test_energies_and_state_indices_match_enumeration(backend, model):
    states, energies = states_and_energies(model)
    np.testing.assert_array_equal(model.states(np.arange(len(states))), states)
    np.testing.assert_allclose(model.energies(states), energies, atol=1e-12)
    np.testing.assert_allclose(model.log_weights([2.0])[0], -2 * energies, atol=1e-12)
    digits = backend.asarray(model.digits(states).T[None].copy())
    found = model.energy_kernel([model], backend)(digits, slice(0, 1))
    np.testing.assert_allclose(backend.to_numpy(found)[0], energies, atol=1e-12)


def test_a_qubo_as_spins_has_the_same_energies():
    qubo = Qubo(np.random.default_rng(1).normal(size=(6, 6)), offset=-1.0)
    np.testing.assert_allclose(qubo.to_ising().log_weights(), qubo.log_weights(), atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "periodic", "bonds"),
    [
        ((5,), False, 4),
        ((5,), True, 5),
        ((3, 4), False, 17),
        ((3, 4), True, 24),
        ((3, 3, 3), True, 81),
        ((2, 3), True, 9),
    ],
)
def test_lattices_have_their_bonds(shape, periodic, bonds):
    assert len(dfgpu.lattice(shape, periodic=periodic).edges) == bonds


@pytest.mark.parametrize(("law", "variance"), [("pm", 1), ("gaussian", 1), ("uniform", 1 / 3)])
def test_couplings_follow_their_law_and_seed(law, variance):
    first, again, other = (dfgpu.chain(40_001, couplings=law, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert abs(first.couplings.mean()) < 5 * (variance / 40_000) ** 0.5
    assert abs(first.couplings.var() - variance) < 5 * variance * (2 / 40_000) ** 0.5
