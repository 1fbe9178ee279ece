"""Which features extractor a policy gets, and how a frozen one is kept as it is."""

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN

from recall_rl.agents.networks.encoder import SMALLEST_NATURE_IMAGE, Encoder
from recall_rl.base.spaces.observations import ObservationSpec, Sensor


def make_encoder(policy: BasePolicy) -> Encoder | None:
    """The default encoder with the policy's settings, or None if the user chose another extractor."""
    if policy.features_extractor_class is Encoder:
        options = {name: vars(policy)[name] for name in ("normalize_images", "normalize_observations", "adapt_units")}
        return Encoder(
            policy.observation_space, slots=vars(policy).get("slot_match"), **options | policy.features_extractor_kwargs
        )
    if policy.normalize_observations:
        raise ValueError("normalize_observations works only with the default features extractor. Use VecNormalize.")
    return None


def stand_in(policy: BasePolicy) -> Encoder | None:
    """An `Encoder` if one of SB3's extractors was chosen and cannot take the policy's space."""
    spec, kind = ObservationSpec(policy.observation_space), policy.features_extractor_class
    sensors, options = spec.sensors.values(), policy.features_extractor_kwargs
    if kind is FlattenExtractor:
        fits, size = not spec.is_dict, 0
    elif kind in (NatureCNN, CombinedExtractor):
        takes_floats = options.get("normalized_image", not policy.normalize_images)
        images = [sensor for sensor in sensors if sensor.is_pixels or (takes_floats and len(sensor.shape) == 3)]
        fits = all(min(image.shape[1:]) >= SMALLEST_NATURE_IMAGE for image in images)
        fits &= not spec.is_dict and bool(images) if kind is NatureCNN else spec.is_dict
        size = options.get("features_dim", 512) if kind is NatureCNN else options.get("cnn_output_dim", 256)
    else:
        return None
    fits &= all(map(_sb3_can_flatten, sensors))
    return None if fits else Encoder(policy.observation_space, size, policy.normalize_images)


def keep_frozen(policy: BasePolicy) -> None:
    """Take a wholly frozen extractor out of training mode, in which batch norm would rewrite its statistics."""
    for module in policy.modules():
        if isinstance(module, BaseFeaturesExtractor) and {one.requires_grad for one in module.parameters()} == {False}:
            module.eval()


def _sb3_can_flatten(sensor: Sensor) -> bool:
    if sensor.counts is None:
        return bool(sensor.shape and sensor.width)
    return len(sensor.shape) <= 1 and sensor.width > 0 and not sensor.low.any()
