"""Tiny quantised releases with random codes, packed without any of specjax's code."""

import functools
import json
import re
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import edit_json

FP8 = ml_dtypes.float8_e4m3fn
PROJECTIONS = r"layers.*(proj\w*|dense)\.weight$"
# Every group and every shard of two is whole.
EVEN = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def pack(codes, bits, order=None):
    """Along the last axis, with the first code in a word's lowest bits."""
    each = 32 // bits
    codes = np.pad(
        codes.astype(np.int64), [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)]
    )
    codes = codes.reshape(*codes.shape[:-1], -1, each)[..., order or slice(None)]
    return (codes << bits * np.arange(each)).sum(-1).astype(np.uint32).view(np.int32)


def integers(random, weight, bits, group, symmetric=False, reordered=False):
    """Codes, zero points, scales, each column's group, and values about as large as `weight`."""
    *rows, columns = weight.shape
    group_of = np.arange(columns) // (columns if group == -1 else group)
    cells, top = (*rows, group_of[-1] + 1), 2**bits
    group_of = random.permutation(group_of) if reordered else group_of
    codes = random.integers(top, size=weight.shape)
    zeros = np.full(cells, top // 2) if symmetric else random.integers(top, size=cells)
    scales = (random.uniform(1, 3, cells) * weight.astype("f4").std() / top).astype("f2")
    values = (codes - zeros[..., group_of]) * scales[..., group_of].astype("f8")
    return codes, zeros, scales, group_of.astype("i4"), values.astype("f4")


def awq(random, name, weight, group=32):
    if len(weight) % 8:
        return None
    codes, zeros, scales, _, values = integers(random, weight, 4, group)
    words = (pack(array.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for array in (codes, zeros))
    return dict(zip(("qweight", "qzeros", "scales"), (*words, scales.T), strict=True)), values


def gptq(random, name, weight, bits=4, group=32, version=1, bias=False, listed=True, **how):
    if weight.shape[0] % 8 or weight.shape[1] % 8:
        return None
    codes, zeros, scales, group_of, values = integers(random, weight, bits, group, **how)
    ones = pack(np.ones_like(zeros.T), bits) * (version == 1)
    stored = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits) - ones}
    stored |= {"scales": scales.T} | ({"g_idx": group_of} if listed else {})
    return stored | ({"bias": np.zeros(len(weight), "f2")} if bias else {}), values


def compressed(random, name, weight, bits=4, group=32, packed=True, symmetric=True, **how):
    codes, zeros, scales, group_of, values = integers(random, weight, bits, group, symmetric, **how)
    if packed:
        stored = {"weight_packed": pack(codes, bits), "weight_shape": np.array(weight.shape)}
        zeros = pack(zeros.swapaxes(-1, -2), bits).swapaxes(-1, -2)
    else:
        codes, zeros = ((array - 2 ** (bits - 1)).astype("i1") for array in (codes, zeros))
        stored = {"weight": codes, "input_scale": np.ones(1, "f4")}
    stored |= {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": zeros})
    return stored | ({"weight_g_idx": group_of} if how else {}), values


def fp8(random, name, weight, cell=None, scale="weight_scale", shape=None):
    """Without a `cell`, one scale of this `shape`."""
    rows, columns = weight.shape
    height, width = (each or size for each, size in zip(cell or (0, 0), weight.shape, strict=True))
    scales = random.uniform(2e-3, 2e-2, (-(-rows // height), -(-columns // width))).astype("f4")
    spread = scales.repeat(height, 0).repeat(width, 1)[:rows, :columns]
    codes = np.clip(weight.astype("f4") / spread, -448, 448).astype(FP8)
    stored = {"weight": codes, scale: scales if shape is None else scales.reshape(shape)}
    return stored | {"input_scale": np.ones((), "f4")}, codes.astype("f4") * spread


def of_gptq(bits=4, group=32, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, **more}


def of_compressed(form, *groups, **more):
    listed = {f"group_{i}": {"targets": ["Linear"], "weights": w} for i, w in enumerate(groups)}
    settings = {"format": form, "config_groups": listed, "ignore": ["lm_head"], **more}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", **settings}


def by_module(pattern, matching, others):
    return lambda random, name, weight: (matching if re.search(pattern, name) else others)(
        random, name, weight
    )


like = functools.partial
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
FLOAT8 = {"type": "float", "num_bits": 8}
UNEVEN = {"symmetric": False}
FORMATS = {
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
        like(fp8, cell=(16, 32), scale="weight_scale_inv"),
    ),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, like(fp8, shape=())),
    "fp8 by channel": ({"quant_method": "fbgemm_fp8"}, like(fp8, cell=(1, 0))),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "gptq": (of_gptq(sym=False), gptq),
    "gptq with zero biases": (of_gptq(sym=True), like(gptq, symmetric=True, bias=True)),
    "gptq v2 of 8 bits": (of_gptq(8, checkpoint_format="gptq_v2"), like(gptq, bits=8, version=2)),
    "gptq by row": (of_gptq(8, -1, desc_act=True), like(gptq, bits=8, group=-1, listed=False)),
    "gptq in activation order": (of_gptq(desc_act=True), like(gptq, reordered=True)),
    "gptq with dynamic bits": (
        of_gptq(dynamic={"+:.*[ku]p?_proj": {"bits": 8, "group_size": 64}, "-:.*mtp.*": {}}),
        by_module("(k|up)_proj", like(gptq, bits=8, group=64), gptq),
    ),
    "packed": (of_compressed("pack-quantized", INT4), compressed),
    "packed with zero points": (
        of_compressed("pack-quantized", INT4 | UNEVEN),
        like(compressed, **UNEVEN),
    ),
    "packed in activation order": (
        of_compressed("pack-quantized", INT4 | {"actorder": "group"}),
        like(compressed, reordered=True),
    ),
    "packed in two widths": (
        of_compressed("mixed-precision", INT4, INT8 | UNEVEN),
        by_module("(k|up)_proj", like(compressed, bits=8, group=-1, **UNEVEN), compressed),
    ),
    "bytes": (
        of_compressed("int-quantized", INT8 | UNEVEN),
        like(compressed, bits=8, group=-1, packed=False, **UNEVEN),
    ),
    "bytes of 4 bits": (of_compressed("int-quantized", INT4), like(compressed, packed=False)),
    "floats by tensor": (
        of_compressed("float-quantized", FLOAT8 | {"strategy": "tensor"}),
        like(fp8, shape=(1,)),
    ),
    "floats by block": (
        of_compressed(
            "float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [8, 32]}
        ),
        like(fp8, cell=(8, 32)),
    ),
}


def save(folder, tensors):
    save_file({k: np.array(v, order="C") for k, v in tensors.items()}, folder / "model.safetensors")


def write_release(wide, form, pattern=PROJECTIONS):
    """A release beside the folder `wide`, which then holds the values that its codes stand for."""
    (settings, code), random = (
        FORMATS.get(form) if type(form) is str else form,
        np.random.default_rng(0),
    )
    narrow = shutil.copytree(wide, wide.with_name(f"{wide.name}-narrow"))
    values = load_file(wide / "model.safetensors")
    stored = dict(values)
    for name in sorted(values):
        if re.search(pattern, name) and (found := code(random, name, values[name])):
            del stored[name]
            parts, values[name] = found
            stored = {name.removesuffix("weight") + k: v for k, v in parts.items()} | stored
    save(wide, values)
    save(narrow, stored)
    edit_json(narrow / "config.json", quantization_config=json.loads(json.dumps(settings)))
    return narrow


def narrow_share(module):
    """Of its matrices."""
    from pallas_kernels import matrices

    found = [matrix for matrix in matrices(module) if not isinstance(matrix.data, tuple)]
    return sum(not matrix.is_wide for matrix in found) / len(found)
