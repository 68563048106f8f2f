"""compressed-tensors, as llm-compressor writes it: integers, packed or in bytes, and FP8."""

from typing import NamedTuple

from specjax.checkpoints.quantization.grids import (
    PER_CHANNEL,
    PER_TENSOR,
    Cell,
    Grid,
    check_matrix,
    on_grid,
)
from specjax.checkpoints.quantization.scheme import (
    SCALE_TYPES,
    Fault,
    Parts,
    Scheme,
    expect,
    first_fit,
    pieces,
    read_block,
    read_group,
    refusal,
    require,
)
from specjax.checkpoints.tensors import FP8, Tensor
from specjax.settings import Settings

_METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_KINDS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}
_COMPANIONS = ("_scale", "_zero_point", "_g_idx", "_shape")


class _Layout(NamedTuple):
    """One of the `config_groups`."""

    kind: str
    bits: int
    cell: Cell
    has_zeros: bool
    has_groups: bool


class CompressedTensors(Scheme):
    def __init__(self, settings: Settings) -> None:
        require(settings, _METHOD, "transform_config")
        require(settings.section("sparsity_config"), f"sparse {_METHOD}", "format", "dense")
        listed = settings.section("config_groups")
        groups = [listed.section(name) for name in listed.values]
        of_weights = [group for group in groups if "weights" in group]
        if of_weights:
            require(settings, _METHOD, "format", *_FORMATS, "mixed-precision")
        for group in of_weights:
            require(group, _METHOD, "format", *_FORMATS)
        self._layouts = [_read_layout(group.section("weights")) for group in of_weights]
        self.bits = min((layout.bits for layout in self._layouts), default=16)
        self.rounds_activations = "kv_cache_scheme" in settings or any(
            "input_activations" in group or "output_activations" in group for group in groups
        )

    def assemble(self, parts: Parts) -> Tensor:
        weight, codes = parts.name.removesuffix("_packed"), parts.codes
        names = [weight + suffix for suffix in _COMPANIONS]
        scales, zeros, groups, sizes = parts.take(*names)
        is_packed, shape = weight != parts.name, codes.shape
        expect(parts.name, codes, ("I32",) if is_packed else ("I8", FP8))
        if is_packed:
            shape = tuple(expect(names[3], sizes, ("I64", "I32"), (len(shape),)).read().tolist())
        check_matrix(parts.name, codes.dtype, shape)

        def with_layout(layout: _Layout) -> Tensor:
            own_zeros, each = None, 32 // layout.bits
            if is_packed:
                expect(parts.name, codes, ("I32",), (*shape[:-1], pieces(shape[-1], each)))
            grid = on_grid(names[0], scales, shape, layout.cell)
            if zeros and zeros.dtype == "I32" and is_packed:
                words = (*shape[:-2], pieces(grid.shape[-2], each), grid.shape[-1])
                own_zeros = expect(names[1], zeros, ("I32",), words)
            elif zeros or layout.has_zeros:
                types = (FP8, "I8", *SCALE_TYPES) if layout.kind == "fp8" else ("I8",)
                own_zeros = on_grid(names[1], zeros, shape, layout.cell, types)
            if groups or layout.has_groups:
                expect(names[2], groups, ("I32", "I64"), shape[-1:])
            return Grid(layout.kind, shape, layout.cell, codes, grid, own_zeros, groups).tensor()

        layouts = [one for one in self._layouts if (one.kind == "fp8") == (codes.dtype == FP8)]
        if not layouts:
            raise Fault(f"{parts.name} is {codes.dtype}, which none of the config_groups is")
        # Bytes do not show their bits, and 8 hold whatever 4 do.
        return first_fit(sorted(layouts, key=lambda layout: -layout.bits), with_layout)


def _read_layout(weights: Settings) -> _Layout:
    number, bits = str(weights.get("type", "int")), weights.integer("num_bits", 8)
    if (number, bits) not in _KINDS:
        raise refusal(weights, f"{_METHOD} whose weights are {number} of {bits} bits")
    require(weights, _METHOD, "strategy", "tensor", "channel", "group", "block")
    # An exponent in a byte would be taken for a number.
    require(weights, _METHOD, "scale_dtype", "torch.float32", "torch.float16", "torch.bfloat16")
    match str(weights.get("strategy", "group" if "group_size" in weights else "tensor")).lower():
        case "group":
            cell = (1, read_group(weights, 128))
        case "block":
            cell = read_block(weights, "block_structure")
        case strategy:
            cell = PER_CHANNEL if strategy == "channel" else PER_TENSOR
    has_groups = weights.get("actorder") in ("group", "dynamic", True) and cell[1] > 0
    has_zeros = not weights.flag("symmetric", True)
    return _Layout(_KINDS[number, bits], bits, cell, has_zeros, has_groups)
