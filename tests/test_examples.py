import networkx as nx
import numpy as np
import pytest

from tests.oracles.enumeration import update_matrices

pytest.importorskip("matplotlib")
from examples import harmonic_pid, maze, mean_field_pid, reversal


def test_dear_steps_take_the_shortest_way_through_the_maze():
    graph = nx.grid_2d_graph(*maze.PLAN.shape).subgraph(map(tuple, maze.CELLS.tolist()))
    shortest = nx.shortest_path_length(graph, *map(tuple, maze.CELLS[[maze.START, maze.EXIT]]))
    dear, cheap = (maze.routes(maze.solve(cost), 100) != maze.EXIT for cost in (50.0, 0.005))
    assert np.all(dear.sum(axis=1) == shortest)
    assert cheap.sum(axis=1).mean() > 3 * shortest
    assert not cheap[:, -1].any()


def test_every_path_reverses_and_has_the_stated_chance(monkeypatch):
    monkeypatch.setattr(reversal, "MODEL", reversal.dfgpu.lattice((2, 3)))
    flow = reversal.solve()
    spins = reversal.MODEL.states(flow.sample_paths(200))
    assert np.all(spins[:, 0] == -1)
    assert np.all(spins[:, -1] == 1)
    assert (spins[:, 1:] != spins[:, :-1]).sum(axis=2).max() == 1
    (step,) = update_matrices(reversal.MODEL, reversal.BETA, 1, "random")
    assert np.exp(-flow.kl) == pytest.approx(np.linalg.matrix_power(step, flow.steps)[0, -1])


def test_the_drift_converges_to_the_harmonic_closed_form():
    errors = np.array([harmonic_pid.drift_error(*harmonic_pid.solve(n)) for n in (4, 8, 16)])
    assert np.all(errors[1:] < errors[:-1] / 3.5)
    assert errors[-1] < 0.03


def test_the_mean_field_mean_moves_in_a_straight_line():
    _, means = mean_field_pid.solve()
    line = np.linspace(-1.5, 1.2, means.shape[1])
    assert np.abs(means[0] - line).max() > 0.3
    assert np.abs(means[-1] - line).max() < 1e-6


@pytest.mark.parametrize("example", [maze, reversal, harmonic_pid, mean_field_pid])
def test_the_picture_is_drawn(example, tmp_path):
    figure = example.draw((4, 8)) if example is harmonic_pid else example.draw()
    figure.savefig(tmp_path / "picture.png", dpi=30)
    assert all(axes.has_data() for axes in figure.axes)
