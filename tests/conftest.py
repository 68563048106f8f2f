import gc
import importlib.metadata
import os
from pathlib import Path

import pytest
from jaxtyping import install_import_hook

# Most of the suite's time is XLA's, compiling programs that run once. An empty XLA_FLAGS leaves it
# to optimise them.
if not os.environ.get("SPECJAX_GPU_COMPILE"):
    _FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        _FLAGS += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", _FLAGS)

# Two workers share the cores, and PyTorch's threads would spin for them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A stored program would hide what a test has patched. Those of the store turn it on again.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

# Tracing makes millions of objects, and at the default threshold Python keeps searching them all.
gc.set_threshold(50_000, 20, 20)

# Shapes are enforced in the modules that compute. The others must meet wrong types themselves.
_CHECKED = [
    "core",
    "layers",
    "targets",
    "serving.programs",
    "serving.state",
    "drafters.block",
    "drafters.stepwise",
]
_CHECKED += [f"drafters.{name}" for name in ("base", "head", "lookup", "losses", "search", "union")]
if not os.environ.get("SPECJAX_GPU_COMPILE"):
    install_import_hook(
        ["pallas_kernels", *(f"specjax.{name}" for name in _CHECKED)],
        "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
    )

try:
    import hypothesis
except ImportError:  # The environment of the GPU compile checks does without it.
    pass
else:
    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A test that runs the GPU kernels' interpreter has "interpret" among its parameters."""
    from pallas_kernels.common.backend import has_mosaic
    from tests.support.thorough import skip_surplus_cases

    skip_surplus_cases(items)
    for item in () if has_mosaic() else items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value == "interpret" for value in values):
            item.add_marker(pytest.mark.skip(reason="the GPU kernels need jax 0.11.2"))


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def real_costs():
    """`nodes="auto"` gets set costs, so that no test depends on a clock. Yields the real way."""
    from specjax.serving.auto import costs
    from tests.support.costs import set_costs

    with pytest.MonkeyPatch.context() as patch:
        find = costs.find
        patch.setattr(costs, "find", set_costs())
        yield find


@pytest.fixture(scope="session")
def shared():
    """Reference outputs, prompts and real configurations, which are kept beside the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("the reference data is not beside the repository")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.checkpoints import write_target

    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafter_folder(tmp_path_factory):
    from tests.support.checkpoints import write_drafter

    return write_drafter(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def plain(tiny_folder):
    """Plain decoding of a random four-layer Qwen3 in float32."""
    import specjax

    return specjax.load(tiny_folder, None, dtype="float32")


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles a program."""
    from jax import monitoring

    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    monitoring.register_event_duration_secs_listener(listen)
    yield seen
    monitoring.unregister_event_duration_listener(listen)
