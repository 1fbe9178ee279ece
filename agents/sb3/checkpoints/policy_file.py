"""`policy.save` and `load`."""

from typing import Any, Self

import torch
from stable_baselines3.common.utils import ConstantSchedule, get_device

from recall_rl.agents.checkpoints.archive import drafting, read_tree
from recall_rl.agents.checkpoints.classes import OWN, find_class, name_of, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import MANIFEST, POLICY_FORMAT, Location, open_zip
from recall_rl.agents.checkpoints.states import check_finite, restore
from recall_rl.agents.sb3.checkpoints.modules import POLICY, SPACES, policy_notes

_LEADING = (*SPACES, "lr_schedule")


class SavablePolicy:
    """A mixin that goes before SB3's policy class. It notes the constructor's arguments, so none can be forgotten."""

    _constructed_with: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls)
        keywords = dict(zip(_LEADING, args, strict=False)) | kwargs
        keywords.pop("lr_schedule", None)
        vars(policy)["_constructed_with"] = {"positional": list(args[len(_LEADING) :]), "keywords": keywords}
        return policy

    def save(self: Any, path: Location) -> None:
        """The policy alone, without its optimiser or any VecNormalize. As safe as `model.save`."""
        with drafting(path) as draft:
            check_finite(POLICY, state := self.state_dict(), self)
            fields = {"policy": name_of(type(self)), "arguments": self._constructed_with}
            modules = {POLICY: draft.add_tree("modules/0", state, POLICY)}
            draft.add_manifest(POLICY_FORMAT, fields | {"notes": policy_notes(vars(self)), "modules": modules})

    @classmethod
    def load(
        cls, path: Location, device: torch.device | str = "auto", *, custom_objects: dict[str, Any] | None = None
    ) -> Self:
        device = get_device(device)
        with open_zip(path) as source, source.blamed(), generators_kept():
            manifest = source.manifest
            if manifest is None or manifest["format"] != POLICY_FORMAT:
                raise CheckpointError("it holds a whole model. Use recall_rl.load(path).policy.")
            is_this = name_of(cls) == manifest["policy"] or package_of(cls) != OWN
            saved = cls if is_this else find_class(manifest["policy"], "policy")
            arguments = read_tree(source, MANIFEST, "arguments", custom_objects=custom_objects or {})[0]
            spaces = [arguments["keywords"].pop(name) for name in SPACES]
            policy: Any = saved(*spaces, ConstantSchedule(0.0), *arguments["positional"], **arguments["keywords"])
            restore(POLICY, policy, read_tree(source, manifest["modules"][POLICY]))
            vars(policy).update(policy_notes(manifest["notes"]))
            if getattr(policy, "use_sde", False):
                policy.reset_noise()
            return policy.to(device)
