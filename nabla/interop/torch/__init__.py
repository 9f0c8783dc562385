"""PyTorch's modules as Nabla's.

`exporting.py` has PyTorch trace the module, and `translating.py` writes the trace down as plain
data. Only those two import PyTorch. `graph.py` runs that data with the functions in `rules/`.
"""

from __future__ import annotations

import sys
from typing import Any

from ...tracebacks import entry_point
from .module import TorchModule
from .rules import torch_rule

__all__ = ["from_torch", "torch_rule"]


@entry_point
def from_torch(module: Any, /, *example_inputs: Any, **example_kwargs: Any) -> TorchModule:
    """A copy of a `torch.nn.Module` as an `nn.Module`, which no longer needs PyTorch.

    Call it with the same arguments as the example, in any sizes that the module's code allows.
    Its tensors have PyTorch's names and layouts, so its `state_dict()` fits the original.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"from_torch: expected a torch.nn.Module, but got {type(module).__name__}. "
            "Call a plain function from the `forward` of one."
        )
    from .exporting import convert

    return convert(module, example_inputs, example_kwargs)
