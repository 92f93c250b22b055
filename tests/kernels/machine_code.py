"""Reads a kernel's machine code for faults that neither the interpreter nor a profile names."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_RESULT = re.compile(r"(?:U?P\w+, )*R(\d+)\b")
_ONLY_READS = "ST", "RED", "R2P", "R2UR", "LDGSTS", "ISETP", "FSETP", "HSETP", "BAR", "WARPSYNC"


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str

    @property
    def written(self):
        result = _RESULT.match(self.operands)
        if not result or self.name.startswith(_ONLY_READS):
            return set()
        parts = set(self.name.split("."))
        matrices = parts & {"2", "4"} if "LDSM" in parts else None
        width = 4 if "128" in parts else 2 if parts & {"64", "WIDE", "CS2R"} else 1
        return set(range(int(result[1]), int(result[1]) + int(min(matrices or [width]))))


def parse(listing):
    return [Instruction(int(at, 16), *rest) for at, *rest in _LINE.findall(listing)]


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return parse(subprocess.check_output(command, text=True))


def loops(code):
    """Each stretch from the target of a backward branch to that branch."""
    for branch in code:
        target = re.search(r"0x([0-9a-f]+)", branch.operands)
        if branch.name.startswith("BRA") and target and int(target[1], 16) < branch.address:
            yield [each for each in code if int(target[1], 16) <= each.address <= branch.address]


def product_loops(code):
    """The innermost loops that use tensor cores."""
    found = [loop for loop in loops(code) if count(loop, "HMMA", "HGMMA")]
    return [loop for loop in found if not any(set(other) < set(loop) for other in found)]


def count(code, *names):
    return sum(each.name.startswith(names) for each in code)


def hazards(code):
    """The writes to a register that an unfinished wgmma still reads as its left operand.

    A wgmma runs until a wait leaves fewer groups pending than have been committed since its own.
    """
    found = set()
    for path in code, *(loop * 2 for loop in loops(code)):
        groups = [set()]  # the last is still open
        for each in path:
            if each.name.startswith("HGMMA"):
                if left := re.match(r"R\d+, R(\d+),", each.operands):
                    groups[-1] |= set(range(int(left[1]), int(left[1]) + 4))
                if "gsb0" in each.operands:
                    groups.append(set())
            elif each.name.startswith("WARPGROUP.DEPBAR"):
                groups = groups[-1 - int(each.operands.rpartition("0x")[2], 16) :]
            elif each.written & set().union(*groups):
                found.add(each.address)
    return len(found)


def prefetches(loop):
    """Whether the copies that one turn starts may still be in flight all through the next."""
    waits = [each for each in loop if each.name == "DEPBAR.LE" and "SB0" in each.operands]
    pending = [int(each.operands.rpartition("0x")[2], 16) for each in waits]
    return bool(pending) and min(pending) >= count(loop, "LDGDEPBAR") > 0


def inspect(cubin):
    code = disassemble(cubin)
    inner = product_loops(code)
    return {
        "hazards": hazards(code),
        "loops": len(inner),
        "spills": sum(count(loop, "STL", "LDL") for loop in inner),
        "integer_conversions": sum(count(loop, "I2F") for loop in inner),
        "shared_stores": sum(count(loop, "STS") for loop in inner),
        "prefetches": all(map(prefetches, inner)),
        "instructions": max(map(len, inner), default=0),
    }
