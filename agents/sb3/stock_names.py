"""The memory and a step's `locals` as sb3-contrib shows them to subclasses and callbacks, which may edit them."""

from typing import Any

import numpy as np
from sb3_contrib.common.recurrent.type_aliases import RNNStates

from recall_rl.agents.acting.collector import Transition
from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.networks.states import StateLayout
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.agents.sb3.stepping import Stepping


class StockNames(Stepping):
    """The tensors are copies of the Collector's state. They are lent out, and taken back before it is next used."""

    _lent: RNNStates | None = None
    _shown: tuple[StateLayout, RNNStates] | None = None

    @property
    def _last_lstm_states(self) -> Any:
        if self._lent is None:
            self._lent = network_of(self.policy).layout.to_states(self.collector.state, self.device)
        return self._lent

    @_last_lstm_states.setter
    def _last_lstm_states(self, states: Any) -> None:
        self._lent = states

    def _take_back_states(self) -> None:
        if self._lent is not None:
            states, self._lent = self._lent, None
            self.collector.state = network_of(self.policy).layout.from_states(states).detach().cpu().numpy()

    def _take_back_locals(self, step: Transition) -> None:
        """As in sb3-contrib, a step goes on from the `lstm_states` of its locals, whatever became of the last ones."""
        if self._shown is not None:
            layout, states = self._shown
            np.copyto(step.decision.state, layout.from_states(states).cpu().numpy(), where=step.active[:, None])
        self._lent = self._shown = None

    def _locals(self, step: Transition) -> dict[str, Any]:
        network, decision = network_of(self.policy), step.decision
        self._shown = network.layout, network.layout.to_states(decision.state, self.device)
        arrays = {"obs_tensor": step.obs, "episode_starts": step.starts.astype(np.float32)}
        arrays |= {"values": decision.values[:, None], "log_probs": decision.log_probs}
        actions = (
            decision.actions.reshape(-1, *network.actions.shape) if network.actions.continuous else step.env_actions
        )
        names = {"actions": actions, "clipped_actions": step.env_actions, "lstm_states": self._shown[1]}
        return super()._locals(step) | names | {name: as_tensors(array, self.device) for name, array in arrays.items()}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_lent", "_shown"]
