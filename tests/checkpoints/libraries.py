"""Matrices that each format's own library packs and unpacks. None of them is a dependency.

With all of them on PYTHONPATH, `python -m tests.checkpoints.libraries` renews `made_by_libraries`.
Scales are stored in float16 where the format does so, and widened before the library multiplies.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.releases import (
    FLOAT8,
    FORMATS,
    FP8,
    INT4,
    INT8,
    UNEVEN,
    integers,
    like,
    of_compressed,
    of_gptq,
    save,
)

torch = pytest.importorskip("torch")


def inner(name, *bare):
    """A module, without the `__init__` of its library or of the `bare` packages in that.

    Those need a GPU, or another version of transformers.
    """
    library = name.partition(".")[0]
    for package in (library, *(f"{library}.{each}" for each in bare)):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package) or pytest.skip(f"needs {package}")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return pytest.importorskip(name)


def arrays(tensors):
    def array(tensor):
        is_fp8 = tensor.dtype == torch.float8_e4m3fn
        return tensor.view(torch.uint8).numpy().view(FP8) if is_fp8 else tensor.detach().numpy()

    return {name: array(tensor) for name, tensor in tensors.items() if tensor is not None}


def linear_of(values):
    linear = torch.nn.Linear(*values.shape[::-1], bias=False)
    linear.weight.data = torch.tensor(values)
    return linear


def autoawq(random, name, weight):
    gemm = inner("awq.modules.linear.gemm", "modules.linear")
    _, zeros, scales, _, values = integers(random, weight, 4, 32)
    given = (torch.tensor(array.T.astype("f4")) for array in (scales, zeros))
    layer = gemm.WQLinear_GEMM.from_linear(linear_of(values), 4, 32, False, *given)
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
    return arrays(layer.state_dict()), values.T.numpy()


def autogptq(random, name, weight, bits=4, group=32, **how):
    layers = inner("auto_gptq.nn_modules.qlinear.qlinear_cuda", "nn_modules")
    codes, zeros, scales, group_of, _ = integers(random, weight, bits, group, **how)
    zeros = np.maximum(zeros, 1)  # It cannot store 0.
    values = ((codes - zeros[:, group_of]) * scales[:, group_of].astype("f8")).astype("f4")
    layer = layers.QuantLinear(bits, group, *weight.shape[::-1], bias=True)
    given = (torch.tensor(array.astype("f4")) for array in (scales, zeros))
    layer.pack(linear_of(values), *given, torch.tensor(group_of))
    values = layer(torch.eye(weight.shape[1])).T.numpy()
    return arrays(layer.state_dict() | {"scales": layer.scales.half()}), values


def gptqmodel(random, name, weight, bits=4, group=32, version=1, **how):
    inner("gptqmodel").DEBUG_ON = False
    layers = inner("gptqmodel.nn_modules.qlinear.torch", "models")
    tools = inner("gptqmodel.utils.model")
    _, zeros, scales, group_of, values = integers(random, weight, bits, group, **how)
    sizes = {"in_features": weight.shape[1], "out_features": len(weight), "register_buffers": True}
    layer = layers.TorchLinear(bits=bits, group_size=group, sym=False, desc_act=True, **sizes)
    given = (torch.tensor(array.astype("f4")) for array in (scales, zeros))
    layer.pack_original(linear_of(values), *given, torch.tensor(group_of))
    if version == 1:
        config = inner("gptqmodel.quantization.config").QuantizeConfig(bits=bits)
        tools.convert_gptq_v2_to_v1_format_module(layer, config)
    stored = {name: array.copy() for name, array in arrays(layer.state_dict()).items()}
    if version == 1:
        tools.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.scales = layer.scales.float()
    return stored, layers.PackableQuantLinear.dequantize_weight(layer).T.numpy()


def compressed_tensors(form, settings):
    def code(random, name, weight):
        library = pytest.importorskip("compressed_tensors", "0.15")
        arguments = library.quantization.QuantizationArgs(**settings)
        scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
        linear = linear_of(weight.astype("f4"))
        library.quantization.initialize_module_for_quantization(linear, scheme)
        state = {name: tensor.detach() for name, tensor in linear.state_dict().items()}
        top = 448 if settings["type"] == "float" else 2 ** (settings["num_bits"] - 1)
        state["weight_scale"].uniform_(2, 4).mul_(state["weight"].std() / top)
        if arguments.symmetric:
            state["weight_zero_point"].zero_()
        else:
            state["weight_zero_point"].random_(-top // 2, top // 2)
        compressor = library.compressors.BaseCompressor.get_value_from_registry(form)
        stored = compressor.compress(state, scheme)
        return arrays(stored), compressor.decompress(stored, scheme)["weight"].numpy()

    return of_compressed(form, settings), code


def transformers_fp8(form):
    def code(random, name, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        stored, _ = FORMATS[form][1](random, name, weight)
        codes = torch.tensor(stored["weight"].view("u1")).view(torch.float8_e4m3fn)
        scales = torch.tensor(stored.get("weight_scale", stored.get("weight_scale_inv")))
        return stored, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32).numpy()

    return FORMATS[form][0], code


BLOCKS = {"strategy": "block", "block_structure": [24, 32]}
LIBRARIES = {
    "AutoAWQ": (FORMATS["awq"][0], autoawq),
    "AutoGPTQ 4": (of_gptq(sym=True), like(autogptq, symmetric=True)),
    "AutoGPTQ 4 reordered": (of_gptq(desc_act=True), like(autogptq, reordered=True)),
    "AutoGPTQ 8 by row": (of_gptq(8, -1), like(autogptq, bits=8, group=-1)),
    "GPTQModel 4 v1": (of_gptq(desc_act=True), like(gptqmodel, reordered=True)),
    "GPTQModel 8 v1": (of_gptq(8), like(gptqmodel, bits=8)),
    "GPTQModel 4 v2": (of_gptq(checkpoint_format="gptq_v2"), like(gptqmodel, version=2)),
    "packed 4": compressed_tensors("pack-quantized", INT4),
    "packed 4 with zeros": compressed_tensors("pack-quantized", INT4 | UNEVEN),
    "packed 8 with zeros": compressed_tensors("pack-quantized", INT8 | UNEVEN),
    "bytes with zeros": compressed_tensors("int-quantized", INT8 | UNEVEN),
    "bytes by tensor": compressed_tensors("int-quantized", INT8 | {"strategy": "tensor"}),
    "floats by channel": compressed_tensors("float-quantized", FLOAT8 | {"strategy": "channel"}),
    "floats by block": compressed_tensors("float-quantized", FLOAT8 | BLOCKS),
    **{form: transformers_fp8(form) for form in FORMATS if form.startswith("fp8")},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    random, found, folder = (
        np.random.default_rng(0),
        {},
        Path(__file__).with_name("made_by_libraries"),
    )
    for form, (_, code) in LIBRARIES.items():
        parts, values = code(random, form, random.standard_normal((32, 64), "f4"))
        found |= {f"{form}.{name}": part for name, part in parts.items() if name != "bias"}
        found[f"{form}.values"] = values
    folder.mkdir(exist_ok=True)
    save(folder, found)
    forms = {form: settings for form, (settings, _) in LIBRARIES.items()}
    (folder / "settings.json").write_text(json.dumps(forms) + "\n")
