"""What one round of a compiled loop launches, and how many bytes each launch moves.

A launch reads its operands and writes its results, each once. Of an operand that it only indexes or
updates in place, it moves just those elements. Attention counts as reading a full cache, and the
card's own caches are not modelled.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from tests.gpu_compile.checks import FREE, Instruction, Module, size_in_bytes
from tests.gpu_compile.compiler import Program

_APPEND = "append_rows/mpmd_map"  # the one kernel that touches little of its largest operands
_VIEWS = {"bitcast", "get-tuple-element"}
_UPDATES = {"scatter", "dynamic-update-slice"}
_WHOLE = {"reduce", "reduce-window", "dot", "sort", "topk", "custom-call"}  # read all their input


class Launch(NamedTuple):
    """`stored` counts the bytes of arrays that outlast a round, and `passing` those of the rest."""

    instruction: Instruction
    stored: int
    passing: int

    @property
    def stage(self) -> str:
        found = re.search(r"/(propose|verify|choose|commit|observe)/", self.instruction.attributes)
        return found[1] if found else "other"


def round_launches(program: Program) -> list[Launch]:
    """Those of the outer loop's condition and body. An inner loop's count once for each turn.

    A loop whose turns are not known, such as that of a drafter's passes, counts once.
    """
    module = Module(program)
    (loop,) = (one for one in module.computations[module.entry] if one.is_open_loop)
    by_name = {one.name: one for body in module.computations.values() for one in body}

    def is_stored(name):
        one = by_name[name]
        return is_stored(one.operands[0]) if one.opcode in _VIEWS else one.opcode == "parameter"

    def launch(one):
        reads, written = _moved(module, one, [by_name[name] for name in one.operands])
        stored = sum(n for name, n in zip(one.operands, reads, strict=True) if is_stored(name))
        kept = _written_in_place(one, [by_name[name] for name in one.operands])
        return Launch(one, stored + kept, sum(reads) - stored + written - kept)

    executed = (one for callee in loop.callees for one in module.in_turns(callee))
    idle = FREE | {"constant"}
    return [launch(one) for one in executed if one.opcode not in idle and not _is_empty(one)]


def _is_empty(instruction):
    """Whether this only names a buffer for a kernel to fill."""
    return 'custom_call_target="AllocateBuffer"' in instruction.attributes


def _updated(launch):
    """The operands whose buffers a kernel's results take over."""
    return list(map(int, re.findall(r"\}: \((\d+), \{", launch.attributes)))


def _written_in_place(launch, operands):
    if launch.opcode != "custom-call" or _APPEND in launch.attributes:
        return 0
    return sum(_size(operands[i]) for i in _updated(launch) if not _is_empty(operands[i]))


def _moved(module, launch, operands):
    """The bytes read of each operand, and those written."""
    if launch.opcode == "custom-call" and _APPEND in launch.attributes:
        caches = _updated(launch)
        reads = [0 if index in caches else _size(one) for index, one in enumerate(operands)]
        return reads, sum(reads)
    if launch.opcode != "fusion":
        return [_size(one) * (not _is_empty(one)) for one in operands], _size(launch)
    body = module.computations[launch.callees[0]]
    by_name = {one.name: one for one in body}
    roots = (
        [by_name[name] for name in body[-1].operands] if body[-1].opcode == "tuple" else body[-1:]
    )
    # The elements that are needed of each value, from the results back to the parameters.
    needed, written = Counter(), 0
    for root in roots:
        while root.opcode == "bitcast":
            root = by_name[root.operands[0]]
        news = [by_name[name] for name in root.operands[1:]] if root.opcode in _UPDATES else [root]
        needed.update({one.name: _elements(one) for one in news})
        written += max(map(_size, news))
    for one in reversed(body):
        for name in one.operands if needed[one.name] else ():
            whole = _elements(by_name[name])
            wanted = whole if one.opcode in _WHOLE else needed[name] + needed[one.name]
            needed[name] = min(wanted, whole)
    parameters = sorted((x for x in body if x.opcode == "parameter"), key=lambda x: int(x.literal))
    return [_size(one) * needed[one.name] // _elements(one) for one in parameters], written


def _elements(instruction):
    return max(sum(math.prod(shape) for _, shape in instruction.arrays), 1)


def _size(instruction):
    return sum(size_in_bytes(*array) for array in instruction.arrays)
