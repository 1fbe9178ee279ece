"""What `RecurrentPPO(framework="tensorflow")` acts and updates with."""

from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.tensorflow.runner import TensorFlowRunner
from recall_rl.agents.tensorflow.support import check_training, supported_network
from recall_rl.agents.tensorflow.twin import Twin
from recall_rl.agents.tensorflow.update import TensorFlowUpdate


class Backend:
    """Both methods first bring TensorFlow up to date with `model.policy`. Nothing here needs saving."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._twin: Twin | None = None

    def runner(self) -> TensorFlowRunner:
        check_training(self._model)
        # A policy keeps its network until a module or parameter is replaced.
        if self._twin is None or self._twin.network is not network_of(self._model.policy):
            twin = Twin(supported_network(self._model))
            self._runner, self._update, self._twin = TensorFlowRunner(twin), TensorFlowUpdate(twin), twin
        self._twin.mirror.pull()
        return self._runner

    def update(self) -> TensorFlowUpdate:
        self.runner()
        self._update.pull()
        return self._update

    def __reduce__(self) -> tuple[type, tuple[BaseAlgorithm]]:
        """Graphs cannot be copied, so a copy of the model builds its own."""
        return Backend, (self._model,)
