"""Training drafters: `train(target=..., data=..., out=...)`."""

from specjax.training.run import train

__all__ = ["train"]
