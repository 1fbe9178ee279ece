import numpy as np

from recall_rl.agents.kernels.route import Route


def one_step(tower, inputs, state):
    """The outputs and the next state, from a route with rows to spare."""
    route = Route(len(state) + 2, state.shape[1])
    x = route.new(inputs.shape[1])
    y = route.through(tower.layers, x)
    x[:-2], route.state[:-2] = np.asarray(inputs), np.asarray(state)
    route.run(len(state))
    assert not route.next_state[-2:].any()
    return y[:-2], route.next_state[:-2]
