"""Reinforcement learning for agents that have to remember. Only the names in `__init__.pyi` are public.

Importing this package registers the test tasks. Everything that needs torch loads on first use.
"""

import lazy_loader

from recall_rl.envs import register_tasks

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_tasks()
