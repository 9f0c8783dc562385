"""Modules, layers, optimizers and fine-tuning, and the activations and initializers of `jax.nn`."""

from .. import hints as _hints
from ..ops.elementwise import relu
from ..ops.indexing.gathering import one_hot
from ..ops.special import log_sigmoid, logsumexp, silu, softplus
from . import finetune, functional, initializers, optim
from .activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    identity,
    leaky_relu,
    log1mexp,
    log_softmax,
    logmeanexp,
    mish,
    relu6,
    selu,
    sigmoid,
    soft_sign,
    softmax,
    sparse_plus,
    sparse_sigmoid,
    squareplus,
    standardize,
    swish,
    tanh,
)
from .attention import (
    MultiHeadAttention,
    RotaryEmbedding,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
)
from .convolution import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from .heads import dot_product_attention
from .layers import (
    ELU,
    GELU,
    Dropout,
    Embedding,
    LeakyReLU,
    Linear,
    LogSoftmax,
    Mish,
    ReLU,
    Sequential,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from .module import Module
from .noise import using_key
from .normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from .recurrent import GRU, LSTM

_hints.hinting(__name__)

__all__ = [
    "AvgPool1d", "AvgPool2d", "AvgPool3d", "BatchNorm", "Conv1d", "Conv2d", "Conv3d",
    "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Dropout", "ELU", "Embedding", "GELU",
    "GRU", "GroupNorm", "LSTM", "LayerNorm", "LeakyReLU", "Linear", "LogSoftmax", "MaxPool1d",
    "MaxPool2d", "MaxPool3d", "Mish", "Module", "MultiHeadAttention", "RMSNorm", "ReLU",
    "RotaryEmbedding", "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh",
    "TransformerDecoderLayer", "TransformerEncoderLayer", "celu", "dot_product_attention", "elu",
    "finetune", "functional", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "initializers", "leaky_relu", "log1mexp", "log_sigmoid", "log_softmax",
    "logmeanexp", "logsumexp", "mish", "one_hot", "optim", "relu", "relu6", "selu", "sigmoid",
    "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus",
    "standardize", "swish", "tanh", "using_key",
]  # fmt: skip
