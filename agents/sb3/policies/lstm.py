"""sb3-contrib's three policies: the same arguments, weights and initialisation."""

from sb3_contrib import ppo_recurrent as stock

from recall_rl.agents.sb3.policies.actor_critic import ActorCritic


class MlpLstmPolicy(ActorCritic):
    pass


class CnnLstmPolicy(ActorCritic, stock.CnnLstmPolicy):
    pass


class MultiInputLstmPolicy(ActorCritic, stock.MultiInputLstmPolicy):
    pass


FOR_STOCK_CLASS: dict[type, type[ActorCritic]] = {
    stock.MlpLstmPolicy: MlpLstmPolicy,
    stock.CnnLstmPolicy: CnnLstmPolicy,
    stock.MultiInputLstmPolicy: MultiInputLstmPolicy,
}
