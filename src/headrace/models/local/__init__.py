"""The embedded model: mistral.rs running a Hugging Face chat model on this machine."""

from .model import DEFAULT_MODEL, LocalModel

__all__ = ["DEFAULT_MODEL", "LocalModel"]
