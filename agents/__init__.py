"""Memory cores, policies and the algorithms that train them."""

import sys
from functools import partial
from types import ModuleType

# Stored pickles, which SB3's own loaders run, name MemoryPolicy and EpisodeReplayBuffer by these modules.
for _name in "policies", "policies.memory", "replay", "replay.buffer":
    _module = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(_module).update(__path__=[], __getattr__=partial(getattr, sys.modules["recall_rl"]))
