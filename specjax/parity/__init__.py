"""Whether an engine's output is right: against plain decoding, and against transformers."""

from specjax.parity.divergence import Divergence
from specjax.parity.result import Check, Comparison, Difference, Stage
from specjax.parity.run import compare
from specjax.parity.saving import save_reference

__all__ = ["Check", "Comparison", "Difference", "Divergence", "Stage", "compare", "save_reference"]
