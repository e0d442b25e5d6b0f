"""What a program that XLA compiled for a GPU does in one run, read from its HLO text."""

import math
import re
from collections import Counter
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z0-9-]+)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "partition-id")


class Instruction(NamedTuple):
    size: int  # of its result, in bytes
    opcode: str
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


def work(hlo: str) -> dict[str, int]:
    """`kernels`; `traffic_bytes`, which is all their operands and results; and `sent_bytes`, by ring collectives.

    A loop counts once for each turn, and a conditional as its lightest branch.
    """
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        entry = name if is_entry else entry
        computations[name] = {
            own: Instruction(_bytes(shape), opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for own, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }

    def called(instruction: Instruction, keys: str) -> list[Computation]:
        lists = re.findall(rf"\b(?:{keys})=(\{{.*?\}}|\S+)", instruction.attributes)
        return [computations[name] for names in lists for name in re.findall(r"%([^\s,}]+)", names)]

    def of_instruction(instruction: Instruction, among: Computation) -> Counter[str]:
        size, opcode, operands, attributes = instruction
        if opcode in _NO_WORK or opcode.endswith("-done"):
            return Counter()
        if opcode == "conditional":
            branches = called(instruction, "branch_computations|true_computation|false_computation")
            return min(map(of_computation, branches), key=lambda branch: branch["traffic_bytes"])
        if opcode in ("while", "call", "async-start"):
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            (body,) = map(of_computation, called(instruction, "body|calls|to_apply"))
            return Counter({key: count * int(turns[1] if turns else 1) for key, count in body.items()})
        read = [among[operand].size for operand in operands]
        if opcode.endswith("-start") and opcode != "all-reduce-start":  # its result lists its operands again
            size -= sum(read)
        untouched = sum(map(_outside_slices, called(instruction, "calls")))
        sent = _sent(opcode.removesuffix("-start"), read, size, attributes)
        return Counter(kernels=1, traffic_bytes=sum(read) + size - untouched, sent_bytes=int(sent))

    def of_computation(computation: Computation) -> Counter[str]:
        return sum((of_instruction(each, computation) for each in computation.values()), Counter())

    total = of_computation(computations[entry])
    return {key: total[key] for key in ("kernels", "traffic_bytes", "sent_bytes")}


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(map(int, filter(None, sides.split(",")))) // 8 for bits, sides in arrays)


def _outside_slices(fusion: Computation) -> int:
    """What a kernel leaves alone of the arrays that a loop works on a slice of, such as a stack of layers."""
    untouched = 0
    for name, array in fusion.items():
        users = [each for each in fusion.values() if name in each.operands] if array.opcode == "parameter" else []
        if len(users) == 1 and users[0].operands[0] == name:
            if users[0].opcode == "dynamic-slice":
                untouched += array.size - users[0].size
            elif users[0].opcode == "dynamic-update-slice":  # in place
                untouched += 2 * array.size - fusion[users[0].operands[1]].size
    return untouched


def _sent(opcode: str, read: list[int], written: int, attributes: str) -> float:
    if opcode == "collective-permute":
        return sum(read)
    if "replica_groups" not in attributes:
        return 0
    if opcode == "ragged-all-to-all":  # the larger buffer is room for the worst case
        payload = min(read[:2])
    else:
        payload = 2 * written if opcode == "all-reduce" else max(sum(read), written)
    return payload * (1 - 1 / _group_size(attributes))


def _group_size(attributes: str) -> float:
    """XLA writes the groups as lists, as a shape, or as axes of a mesh. With none of them, all devices take part."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(shaped[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        return math.prod(int(size) for axis, size in re.findall(r"('\w+')=(\d+)", mesh[1]) if axis in mesh[2])
    return math.inf
