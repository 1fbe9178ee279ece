"""What a user may do to modules and parameters that kernels would not notice. Torch has no public view of hooks."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.modules import module as torch_module

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]


class Obstacle(Exception):
    """Kernels would not do exactly what torch does. The message says why, as a clause."""


def is_altered(module: nn.Module) -> bool:
    """Whether it has a hook, or a forward method that is not its class's."""
    is_replaced = any(name.startswith("forward") and callable(value) for name, value in vars(module).items())
    return is_replaced or any(getattr(module, name) for name in HOOKS) or any(GLOBAL_HOOKS)


def check_modules(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if is_altered(module):
            raise Obstacle(f"a {type(module).__name__} has a hook, or a forward method of its own")


def check_tensor(tensor: torch.Tensor | None, shape: tuple[int, ...] | None = None) -> None:
    """Kernels read it where it lies, and set its gradient themselves."""
    if tensor is None:
        raise Obstacle("a layer has no bias")
    if not tensor.is_cpu or tensor.dtype != torch.float32:
        raise Obstacle(f"weights are {tensor.dtype} on {tensor.device}, and kernels take float32 on the CPU")
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.is_leaf and tensor.layout == torch.strided
    if not (is_plain and tensor.is_contiguous()):
        raise Obstacle("a weight is not a plain, contiguous parameter")
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        raise Obstacle("a parameter has a gradient hook")
    if shape is not None and tensor.shape != shape:  # torch would broadcast it, and a kernel would read beyond it
        raise Obstacle(f"a parameter has the shape {tuple(tensor.shape)} where its layer needs {shape}")


def check_untied(parameters: list[torch.Tensor]) -> None:
    """Each kernel writes the gradient of its own use alone, where torch would add them up."""
    if len(set(map(id, parameters))) < len(parameters):
        raise Obstacle("two layers share a parameter")
