"""Checkpoints: Nabla's own, and the safetensors files of other libraries."""

from .trees import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
