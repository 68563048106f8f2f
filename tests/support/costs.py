"""Costs of rounds that are set, in the place of measured ones."""

import numpy as np

from specjax.serving.auto import costs


def made_up(grid, drafting=0.05, node=0.02, row=0.0):
    """A plain round of one row costs 1. Each further row, and each node of each, adds to that."""
    return costs.Costs(
        grid,
        np.array(
            [
                [
                    1 + row * (rows - 1) + drafting * (room > 0) + node * rows * live
                    for room, live in grid.trees
                ]
                for rows in grid.rows
            ]
        ),
    )


def set_costs(**prices):
    """A stand-in for `costs.find`."""

    def find(programs, seconds, rows, context, insists=False):
        return rows, made_up(costs.grid_for(programs, len(rows.state.done)), **prices)

    return find
