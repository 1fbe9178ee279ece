"""A model's reward providers and demonstrations, for any learner whose settings have them."""

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from recall_rl.agents.acting.actor import Actor
from recall_rl.agents.imitation.cloner import Cloner, check_normalizer
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.learners.protocol import Learner
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.base.arguments import check_finite, check_integer
from recall_rl.base.arrays import named
from recall_rl.base.peers import ALONE
from recall_rl.episodes.columns import combine
from recall_rl.episodes.demos.read import Demos
from recall_rl.wrappers.rewards.demonstrations import Demonstrations
from recall_rl.wrappers.rewards.gail import GAIL
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.training import check_providers, set_up
from recall_rl.wrappers.rewards.wrapper import find_wrapper, refuse_unknown_providers

PASSES, FEWEST_STEPS, MOST_STEPS, REPORTS = 20, 500, 5_000, 5
Built = tuple[list[RewardProvider], list[nn.Module], Cloning | None]  # the providers, the loss terms and the cloning


def adopt_providers(model: BaseAlgorithm, is_new: bool) -> None:
    """A new model, unlike one that is being loaded, adds its RewardWrapper's."""
    if not hasattr(model, "reward_providers"):
        return
    model.reward_providers, wrapper = check_providers(model.reward_providers), find_wrapper(model.env)
    if is_new and wrapper is not None:
        model.reward_providers += [one for one in wrapper.providers if one not in model.reward_providers]
        if (strength := getattr(model, "extrinsic_strength", 1)) == 1:
            vars(model)["extrinsic_strength"] = wrapper.extrinsic_strength
        elif wrapper.extrinsic_strength not in (1, strength):
            raise ValueError(
                f"extrinsic_strength is {strength} for the model and {wrapper.extrinsic_strength} for its "
                "RewardWrapper. Set it in one place."
            )


def prepare(model: BaseAlgorithm, settings: object) -> None:
    """Just before the learner is built."""
    if not isinstance(cloning := getattr(model, "cloning", None), Cloning | None):
        raise TypeError(f"cloning must be a Cloning, as in cloning=Cloning(demos), not {cloning!r:.80}")
    if hasattr(model, "reward_providers"):
        vars(settings)["reward_providers"] = model.reward_providers = check_providers(model.reward_providers)
        for provider in model.reward_providers:
            set_up(provider, model.observation_space, model.action_space, model.device)


def of(model: BaseAlgorithm) -> Built:
    providers, terms = (list(getattr(model, name, None) or ()) for name in ("reward_providers", "loss_terms"))
    return providers, terms, getattr(model, "cloning", None)


def check_unchanged(model: BaseAlgorithm, built: Built) -> None:
    """As `learn` begins. `built` is what `of` gave when the learner was built."""
    providers, terms, cloning = of(model)
    if (providers, terms) != built[:2] or cloning not in (None, built[2]):
        raise ValueError(
            "reward_providers, loss_terms and cloning cannot change once a model is built. Save it, and pass the new "
            "ones to load(), or to a new model with init_path=."
        )
    if hasattr(model, "reward_providers") and (wrapper := find_wrapper(model.env)) is not None:
        refuse_unknown_providers(wrapper, providers)
    if cloning is not None or any(isinstance(provider, GAIL) for provider in providers):
        check_normalizer(normalizer_of(model), model.observation_space)


def pretrain(
    model: BaseAlgorithm, learner: Learner, demos: Demos, steps: int | None, batch_size: int, learning_rate: float
) -> None:
    batch_size = check_integer("batch_size", batch_size, 1)
    learning_rate = check_finite("learning_rate", learning_rate, 0)
    if getattr(model, "framework", "torch") != "torch":
        raise ValueError('pretrain needs framework="torch"')
    check_normalizer(normalizer_of(model), model.observation_space)
    fitted = Demonstrations(demos, model.observation_space, model.action_space)
    steps = min(max(FEWEST_STEPS, PASSES * fitted.steps // batch_size), MOST_STEPS) if steps is None else steps
    rates = np.linspace(learning_rate, 0, check_integer("gradient_steps", steps, 1), endpoint=False)

    def clone(actor: Actor, trained: nn.Module | None = None) -> None:
        """Only the part that is `trained` changes, if one is given."""
        _start_statistics(model, fitted)
        cloner, done = Cloner(fitted, (actor if trained is None else trained).parameters(), model), 0
        for part in np.array_split(rates, min(REPORTS, len(rates))):
            loss = cloner.teach(actor, part.tolist(), batch_size, normalizer_of(model), getattr(model, "peers", ALONE))
            done += len(part)
            if model.verbose >= 1:
                print(f"Cloned {fitted.steps} steps in {done} of {steps} updates, with a loss of {loss:.3g}")

    learner.pretrain(fitted, clone) if hasattr(learner, "pretrain") else clone(learner.actor)


def _start_statistics(model: BaseAlgorithm, demos: Demonstrations) -> None:
    """Normalisers that have seen nothing learn the demonstrations' scale, or the first rollout would undo the work."""
    scaler, episodes = model.get_vec_normalize_env(), demos.buffer.episodes
    if scaler is not None and scaler.norm_obs and scaler.training:
        for key, moments in named(scaler.obs_rms).items():
            for episode in episodes.values() if moments.count < 1 else ():
                moments.update(named(episode.obs)[key])
    normalize = normalizer_of(model) or (lambda obs: obs)
    for module in model.policy.modules():
        if isinstance(module, Encoder) and module.is_fresh():
            module.observe(normalize(combine(np.concatenate, [episode.obs for episode in episodes.values()])))
