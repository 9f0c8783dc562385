"""Modules, layers, optimizers and fine-tuning."""

from .. import hints as _hints
from . import finetune, functional, optim
from .attention import MultiHeadAttention, TransformerDecoderLayer, TransformerEncoderLayer
from .layers import (
    GELU,
    Conv2d,
    Dropout,
    Embedding,
    Linear,
    ReLU,
    Sequential,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from .module import Module
from .normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from .recurrent import GRU, LSTM

# Set this way, since a type checker that saw a `__getattr__` would accept every name.
globals()["__getattr__"] = lambda name: _hints.missing(__name__, name)

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "finetune",
    "functional",
    "optim",
]
