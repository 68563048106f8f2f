"""Finds in a compiled program what would make a round slow, or float32 inexact.

Each check returns its findings as text, so that a failing test names the instruction at fault.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from tests.gpu_compile.compiler import Program

_HLO_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_HLO_TYPES |= {"uint16": "u16", "uint32": "u32"}  # narrow weights and their headers
# These name or pass on buffers and write none themselves.
FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"}
_CONTROL = {"while", "conditional", "call", "async-start"}
_TRANSFERS = {"infeed", "outfeed", "send", "recv"}
_COLLECTIVE = re.compile(r"(all-\w+(?:-all)?|reduce-scatter|collective-\w+?)(?:-start)?")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\d-]*)\((.*?)\)(,.*)?$")


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str
    literal: str  # what stands between its brackets, such as a parameter's number

    @property
    def arrays(self) -> list[tuple[str, tuple[int, ...]]]:
        """The type and the shape of each array in the result."""
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", self.result)
        return [(kind, tuple(map(int, re.findall(r"\d+", axes)))) for kind, axes in arrays]

    @property
    def in_place(self) -> list[int]:
        """The results that a kernel writes into its operands' buffers."""
        aliases = re.search(r"output_to_operand_aliasing=\{(.*?\))\}", self.attributes)
        return [
            int(index or 0) for index in re.findall(r"\{(\d*)\}: ", aliases[1] if aliases else "")
        ]

    @property
    def callees(self) -> list[str]:
        own = re.sub(r"control-predecessors=\{.*?\}|backend_config=.*", "", self.attributes)
        return re.findall(r"%([\w.-]+)", own)

    @property
    def is_open_loop(self) -> bool:
        """Whether this is a loop whose condition the host has to fetch on every turn."""
        return self.opcode == "while" and "known_trip_count" not in self.attributes

    def __str__(self) -> str:
        source = re.search(r'op_name="(.*?)"', self.attributes)
        return f"{self.opcode} {self.name} -> {self.result[:60]} {source[1] if source else ''}"


class Module:
    """The computations of a program's optimised HLO."""

    def __init__(self, program: Program) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for entry, name, body in re.findall(
            r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program.hlo, re.MULTILINE | re.DOTALL
        ):
            self.computations[name] = [_parse(line) for line in body.splitlines()]
            if entry:
                self.entry = name

    def executed(self, computation: str) -> Iterator[Instruction]:
        """The instructions that run as launches or control flow, not those inside fusions."""
        for instruction in self.computations[computation]:
            yield instruction
            if instruction.opcode in _CONTROL:
                for callee in instruction.callees:
                    yield from self.executed(callee)

    def in_turns(self, computation: str) -> Iterator[Instruction]:
        """What is `executed`, without the control flow, and as often as known loops repeat it."""
        for one in self.computations[computation]:
            if one.opcode not in _CONTROL:
                yield one
                continue
            turns = re.search(r"known_trip_count\W+n\W+(\d+)", one.attributes)
            for callee in one.callees * (int(turns[1]) if turns else 1):
                yield from self.in_turns(callee)

    def contents(self, instruction: Instruction) -> Iterator[Instruction]:
        """An instruction and everything that is fused into it."""
        yield instruction
        if instruction.opcode == "fusion":
            for inner in self.computations[instruction.callees[0]]:
                yield from self.contents(inner)


def host_waits(program: Program) -> list[str]:
    """Where the host must wait for the device. A loop of rounds accounts for one."""
    module = Module(program)
    return [
        str(instruction)
        for instruction in module.executed(module.entry)
        if instruction.is_open_loop
        or instruction.opcode in {"conditional", *_TRANSFERS}
        or "S(5)" in instruction.result  # A buffer in host memory.
        or re.search(r'custom_call_target="[^"]*callback', instruction.attributes)
    ]


def collectives(program: Program) -> list[tuple[str, int]]:
    """What cards exchange in one turn of the open loop, or else in the whole program.

    Each comes with the bytes of its result on one card, as often as inner loops repeat it.
    """
    module = Module(program)

    def within(computation):
        for one in module.in_turns(computation):
            if kind := _COLLECTIVE.fullmatch(one.opcode):
                # A start also lists its operands, though a sum's only in newer releases of XLA.
                is_bare = kind[1] == "all-reduce" and not one.result.startswith("((")
                is_paired = one.opcode.endswith("-start") and not is_bare
                arrays = [array for array in one.arrays if array[1] or not is_paired]
                arrays = arrays[len(arrays) // 2 * is_paired :]
                yield kind[1], sum(size_in_bytes(*array) for array in arrays)

    loops = [one for one in module.executed(module.entry) if one.is_open_loop]
    roots = loops[0].callees if loops else [module.entry]
    return [found for root in roots for found in within(root)]


def copies(
    program: Program, arrays, *, in_loops_only: bool = False, by_shape: bool = False
) -> list[str]:
    """Instructions that read one of these arrays and write an eighth of its size or more.

    That covers a copy, a cast, a transpose, a pad and a large slice. Products, attention and
    updates in place do not count. Arrays are known by their type and number of elements, or
    `by_shape` where activations have as many.
    """

    def known_as(kind, shape):
        return kind, math.prod(shape), tuple(n for n in shape if n != 1 and by_shape)

    def buffers(instruction):
        return [known_as(*array) for array in instruction.arrays]

    def source(instruction):
        while instruction.opcode == "bitcast":
            instruction = by_name[instruction.operands[0]]
        return instruction

    module = Module(program)
    watched = {known_as(_HLO_TYPES[x.dtype.name], x.shape) for x in jax.tree.leaves(arrays)}
    by_name = {one.name: one for body in module.computations.values() for one in body}
    watched = {buffer for buffer in watched if buffer[1]}  # An empty array costs nothing.
    roots = [module.entry]
    if in_loops_only:
        loops = (one for one in module.computations[module.entry] if one.is_open_loop)
        roots = [callee for loop in loops for callee in loop.callees]

    found, seen = [], set()
    for instruction in (one for root in roots for one in module.executed(root)):
        operands = [by_name[name] for name in instruction.operands]
        read = {x for one in operands for x in (*buffers(one), *buffers(source(one)))} & watched
        seen |= read
        if not read or instruction.opcode in FREE:
            continue
        kept = instruction.in_place if instruction.opcode == "custom-call" else []
        written = [x for index, x in enumerate(buffers(instruction)) if index not in kept]
        for inner in module.contents(instruction):
            target = source(by_name[inner.operands[0]]) if inner.operands else inner
            if inner.opcode in ("dot", "custom-call"):
                written = [buffer for buffer in written if buffer in read]
            elif inner.opcode in ("scatter", "dynamic-update-slice") and target.opcode in FREE:
                written = _without(written, buffers(inner))
        if any(8 * size >= least for _, size, _ in written for _, least, _ in read):
            found.append(str(instruction))
    assert seen == watched, f"The program never reads {watched - seen}, so nothing was checked."
    return found


def taken(program: Program, arrays) -> list:
    """Those of the arrays that the program takes. JAX leaves out arguments that it never reads."""
    module = Module(program)
    parameters = (one for one in module.computations[module.entry] if one.opcode == "parameter")
    shapes = {array for one in parameters for array in one.arrays}
    found = [x for x in jax.tree.leaves(arrays) if (_HLO_TYPES[x.dtype.name], x.shape) in shapes]
    assert found, "The program takes none of these arrays."
    return found


def tf32_products(program: Program) -> list[str]:
    """Kernels with TF32 instructions, and float32 products that a library may run in TF32."""
    module = Module(program)
    ours = {name: text for name, text in program.dumps.items() if name.endswith(".ptx")}
    found = [name for name, ptx in (program.ptx | ours).items() if re.search(r"mma\S*\.tf32", ptx)]
    for body in module.computations.values():
        is_float32 = {one.name: one.result.startswith("f32") for one in body}
        for one in body:
            is_product = one.opcode == "dot" or 'custom_call_target="__cublas' in one.attributes
            exact = re.search(r"highest\W+highest|dot_bf16_bf16_f32", one.attributes, re.IGNORECASE)
            if is_product and is_float32[one.operands[0]] and not exact:
                found.append(str(one))
    return found


def size_in_bytes(kind, shape):
    return math.prod(shape) * int(re.sub(r"\D", "", kind) or 8) // 8


def _without(buffers, removed):
    rest = list(buffers)
    for buffer in removed:
        if buffer in rest:
            rest.remove(buffer)
    return rest


def _parse(line: str) -> Instruction:
    parts = _INSTRUCTION.match(line)
    assert parts, f"The format of HLO has changed: {line[:300]}"
    name, result, opcode, operands, attributes = parts.groups("")
    names = re.findall(r"%([\w.-]+)", operands)
    return Instruction(name, result, opcode, names, attributes, operands)
