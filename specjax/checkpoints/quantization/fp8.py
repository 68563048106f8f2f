"""FP8 (E4M3) weights, with a scale for each block, each row or the whole matrix."""

from specjax.checkpoints.quantization.grids import (
    PER_CHANNEL,
    PER_TENSOR,
    Cell,
    Grid,
    check_matrix,
    on_grid,
)
from specjax.checkpoints.quantization.scheme import (
    Parts,
    Scheme,
    expect,
    first_fit,
    read_block,
    require,
)
from specjax.checkpoints.tensors import FP8, Tensor
from specjax.settings import Settings

INVERSE = "_scale_inv"


class FP8Scheme(Scheme):
    """A weight is multiplied by its scale, whether that is called `_scale` or `_scale_inv`."""

    bits, rounds_activations = 8, True

    def __init__(self, settings: Settings) -> None:
        for key in ("fmt", "format"):
            require(settings, "fp8", key, "e4m3", "float8_e4m3fn")
        require(settings, "fp8", "activation_scheme", "dynamic", "static")
        # GPTQModel can store the reciprocal under the same name.
        require(settings, "fp8", "weight_scale_semantics")
        # Releases with 4-bit experts call themselves fp8 too.
        for key in ("expert_dtype", "routed_experts_quant_method"):
            require(settings, "fp8", key, "fp8")
        self._cells = [PER_TENSOR, PER_CHANNEL]
        if "weight_block_size" in settings:
            self._cells = [read_block(settings, "weight_block_size")]

    def assemble(self, parts: Parts) -> Tensor:
        name, codes = parts.name, parts.codes
        for suffix in (INVERSE, "_scale"):
            if scales := parts.take(name + suffix)[0]:
                break
        else:
            suffix = INVERSE
        expect(name, codes, (FP8,))
        check_matrix(name, FP8, codes.shape)

        def with_cell(cell: Cell) -> Tensor:
            grid = on_grid(name + suffix, scales, codes.shape, cell)
            return Grid("fp8", codes.shape, cell, codes, grid).tensor()

        return first_fit(self._cells, with_cell)
