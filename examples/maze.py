"""A maze as a first-exit problem. Run it to draw maze.png.

The prior is a blind random walk. Each step costs a little, and so does each departure from the
prior, so the best policy wanders when steps are cheap and goes straight when they are dear.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import dfgpu

MAZE = """
#####################
#S    #       #     #
# ### # ##### # ### #
#   #   #   #   #   #
### ##### # ##### ###
#   #     #     #   #
# ### ######### ### #
#     #       #     #
# ##### ##### ##### #
#       #   #     # #
# ####### # ##### # #
#         #        E#
#####################
"""
PLAN = np.array([list(row) for row in MAZE.strip().splitlines()])
CELLS = np.argwhere(PLAN != "#")
START, EXIT = (list(PLAN[PLAN != "#"]).index(mark) for mark in "SE")


def solve(step_cost):
    tree = KDTree(CELLS)
    neighbours = tree.sparse_distance_matrix(tree, 1, output_type="coo_matrix")
    walk = dfgpu.MarkovChain.from_graph(neighbours, steps=1).transition()
    return dfgpu.first_exit(walk, step_cost, exits=[EXIT])


def routes(control, n):
    """Paths from the start, which stay at the exit once they reach it."""
    return control.chain(START, steps=1500).sample_paths(n)


def on_the_plan(values):
    picture = np.full(PLAN.shape, np.nan)
    picture[*CELLS.T] = values
    return picture


def draw():
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for (top, bottom), step_cost in zip(figure.subplots(2, 2).T, (0.005, 1.0), strict=True):
        control = solve(step_cost)
        paths = routes(control, 500)
        walked = paths[paths != EXIT]
        visits = np.bincount(walked, minlength=len(CELLS)) / len(paths)
        top.set_title(f"Each step costs {step_cost:g}")
        bottom.set_title(f"{len(walked) / len(paths):.0f} steps to the exit, on average")
        for axes, values, colours, label in [
            (top, control.cost_to_go, "YlGnBu", "cost-to-go"),
            (bottom, visits, "OrRd", "visits per path"),
        ]:
            figure.colorbar(axes.imshow(on_the_plan(values), cmap=colours), label=label)
            axes.set(xticks=[], yticks=[], facecolor="0.45")
            for mark, (row, column) in zip("SE", CELLS[[START, EXIT]], strict=True):
                box = {"boxstyle": "circle,pad=0.1", "color": "white"}
                axes.text(column, row, mark, ha="center", va="center", bbox=box)
    return figure


if __name__ == "__main__":
    draw().savefig("maze.png")
