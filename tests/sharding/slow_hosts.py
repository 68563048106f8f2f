"""Two real processes. `make test-sharding` runs this file, and the suite does not."""

import json

import numpy as np
import pytest

import specjax
from specjax.training import train
from tests.sharding.hosts import DIES_IN_SECOND_SAVE, in_two_processes
from tests.sharding.models import write_family, write_step_drafter
from tests.training.test_run import SHAPES, flags, lines, losses, write_prompts

PROMPTS = [[5, 6, 7], list(range(30, 50)), [9]]
OPTIONS = {"max_new_tokens": 12, "temperature": 0.8, "top_k": 20}

DECODE = f"""
import json, math, specjax
from specjax.checkpoints.files import Tensor
from specjax.cli.hosts import join_hosts

join_hosts()
read = [0]
for name in ("read", "read_part"):
    def counting(*arguments, method=getattr(Tensor, name)):
        values = method(*arguments)
        read[0] += values.size
        return values
    setattr(Tensor, name, counting)

def refusal(action):
    try:
        action()
    except specjax.SpecjaxError as error:
        return str(error)

target, drafter = sys.argv[1:]
mesh = "expert=2,model=2"
found = {{"missing": refusal(lambda: specjax.load(target + "/none" * RANK, None, mesh=mesh))}}
read[0] = 0
engine = specjax.load(target, None, mesh=mesh)
found["read"] = read[0] / engine.target.config.parameter_count()
engine = engine.with_drafter(drafter, nodes=5)
found["differing"] = refusal(lambda: engine.generate([RANK]))
found["one_sided"] = refusal(lambda: engine.generate([1], max_new_tokens=10**9 if RANK else 2))
found["tokens"] = [r.tokens for r in engine.generate_many({PROMPTS}, seed=0, **{OPTIONS})]
found["unseeded"] = engine.generate([1], **{OPTIONS}).tokens
print(json.dumps(found))
"""

TRAIN = """
import signal
from specjax.drafters.block import selector
from specjax.training.run import _Run

selector._TABLE_ROWS = 32  # As for a real vocabulary, its table is made in pieces.
log, arguments = _Run._log, sys.argv[1:]

def signalled(self, position, figures):
    if RANK == 1 and position.step == 2:
        signal.raise_signal(signal.SIGTERM)
    log(self, position, figures)

_Run._log = signalled
on_mesh = [*arguments, "--mesh", "data=2"]
attempts = (
    arguments,
    [*on_mesh, "--seed", str(RANK)],
    [*on_mesh, "--store", arguments[-1] + f"-store-{RANK}"],
    on_mesh,
    on_mesh,
    on_mesh,
)
print(*[main(attempt) for attempt in attempts])
"""


@pytest.fixture
def settings(tmp_path):
    files = {"data": write_prompts(tmp_path / "p.jsonl", 12), "store": tmp_path / "store"}
    return SHAPES | files | {"target": write_family(tmp_path / "target", "llama"), "layers": 1}


def test_decoding(tmp_path):
    target = write_family(tmp_path / "target", "qwen3_5_moe")
    drafter = write_step_drafter(tmp_path / "drafter", "qwen3_5_moe")
    ended = in_two_processes(DECODE, target, drafter, devices=2)
    assert [one.status for one in ended] == [0, 0], ended[0].err + ended[1].err
    first, second = (json.loads(one.out.splitlines()[-1]) for one in ended)
    plain = specjax.load(target, None)
    expected = [plain.generate(p, seed=i, **OPTIONS).tokens for i, p in enumerate(PROMPTS)]
    assert first["tokens"] == second["tokens"] == expected
    assert first["unseeded"] == second["unseeded"]
    # Half, and the routers and norms that every device holds.
    assert 0.5 <= first["read"] == second["read"] < 0.65
    assert first["missing"] == f"Process 1 failed: {second['missing']}"
    assert "differ in their requests" in first["differing"]
    assert first["one_sided"] == f"Process 1 failed: {second['one_sided']}"


def test_training_by_the_clock_with_mistakes_and_a_signal_to_one(settings, tmp_path):
    settings |= {"kind": "ubtree", "minutes": 2, "draft_vocabulary": 64, "out": tmp_path / "out"}
    for one in in_two_processes(
        TRAIN, *flags(settings), "--no-feature-cache", "--out", tmp_path / "out"
    ):
        assert one.out.splitlines()[-1] == "2 2 2 130 0 0", one.err
        for words in (
            "would all train alone",
            "differ in their settings or data",
            "Choose as store a folder that all hosts share",
            "Resuming from step 2",
            "finished already",
        ):
            assert words in one.err
    steps = [step for step, _ in losses(tmp_path / "out")]
    assert steps == list(range(1, len(steps) + 1))
    assert lines(tmp_path / "out")[-1]["tokens_per_round"] >= 1


@pytest.mark.parametrize(("rank", "mesh", "devices"), [(0, "model=2", 1), (1, "data=2,model=2", 2)])
def test_they_train_as_one_device_which_resumes_when_one_is_killed_while_saving(
    settings, tmp_path, rank, mesh, devices
):
    settings |= {"steps": 6, "save_every": 2, "eval_every": 99, "out": tmp_path / "out"}
    code = DIES_IN_SECOND_SAVE.format(rank=rank)
    ended = in_two_processes(code, *flags(settings | {"mesh": mesh}), devices=devices)
    assert ended[rank].status == -9 and ended[1 - rank].status != 0, ended[0].err + ended[1].err
    assert rank == 0 or "have lost each other" in ended[0].err
    steps = []
    train(**settings, progress=lambda stage, share, note: steps.append(note))
    assert steps[0].startswith("step 3,")
    train(**settings | {"out": tmp_path / "unbroken", "store": tmp_path / "own"})
    answers = (next(tmp_path.glob(f"{store}/*/answers.tokens")) for store in ("store", "own"))
    assert len({path.read_bytes() for path in answers}) == 1
    np.testing.assert_allclose(losses(tmp_path / "out"), losses(tmp_path / "unbroken"), rtol=1e-3)


TUNES = """
import numpy as np
from jax.sharding import PartitionSpec as P
from pallas_kernels import using_tuner
from pallas_kernels.tuning import tiles
from specjax.cli.hosts import join_hosts
from specjax.sharding.mesh import distribute, make_mesh
from tests.tuning import planted

join_hosts()
os.environ["SPECJAX_CACHE"], tiles.SWEPT_BYTES = f"{sys.argv[1]}/{RANK}", 4096
bench, mesh = planted.Bench(), make_mesh("model=2")
operation = bench.operation("fast", "good", "slow")
if RANK == 0:  # It does not wait for the other, and has the case in its cache from here on.
    print(bench.choice(operation))
else:
    planted.COSTS["slow"] = 1e-5
    bench.on_run = lambda name: 1 / (name != "fast")
double = functools.partial(operation, "pallas", scale=2)
mapped = jax.shard_map(double, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
with using_tuner(bench.tuner()):
    jax.jit(mapped)(distribute(np.ones((2, 3), "f4"), mesh)).block_until_ready()
print(bench.ran[-1])
"""


def test_a_kernel_that_fails_in_one_process_runs_in_none(tmp_path):
    first, second = in_two_processes(TUNES, tmp_path)
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert (first.out.split()[-1], second.out.split()[-1]) == ("good", "good")
    assert "fast" in first.out.split()
