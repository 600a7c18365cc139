"""One block of a kernel. Threads that are at the same instruction run it together, as NumPy arrays."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from support.ptx import tensor_units
from support.ptx.arithmetic import TYPES, compute, from_bits, to_bits

BUFFER_SHIFT, SHARED_START, ENDED = 40, 1024, -1
RANK_SHIFT = 24
UNWRITTEN = 0xFF
_WAIT = re.compile(r"\{ \.reg \.pred done; AGAIN: \S+ done, (.*?);.*?\}")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s]+")
_WITHOUT_EFFECT = re.compile(
    r"fence|setmaxnreg|griddepcontrol|bar\.warp|.*(prefetch|commit_group|wait_group|\.fence)"
)
_TOGETHER = {"bar": 32, "shfl": 32, "elect": 32, "ldmatrix": 32, "mma": 32, "wgmma": 128}


class Instruction(NamedTuple):
    words: list[str]
    operands: list[str]
    guard: str | None
    is_negated: bool
    has_effect: bool


def parse(text):
    """The instructions, and the position of each label."""
    body = _WAIT.sub(
        r"mbarrier.wait \1;", re.sub(r"//.*", "", text[text.index("\n{", text.index(".entry")) :])
    )
    instructions, labels = [], {}
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"(\$\w+):[{}\s]*", statement):
            labels[label[1]], statement = len(instructions), statement[label.end() :]
        if statement and not statement.startswith("."):
            negation, guard, opcode, operands = _STATEMENT.match(statement).groups()
            has_effect = not _WITHOUT_EFFECT.match(opcode)
            instructions.append(
                Instruction(opcode.split("."), _OPERAND.findall(operands), guard, bool(negation), has_effect)
            )
    return instructions, labels


def _listed(operand):
    return re.findall(r"[^,\s{}\[\]]+", operand)


@dataclass
class _MBarrier:
    arrivals: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0

    def count(self, arrivals=0, more_bytes=0):
        self.arrived, self.awaited_bytes = self.arrived + arrivals, self.awaited_bytes + more_bytes
        assert self.arrived <= self.arrivals, "too many arrivals"
        if (self.arrived, self.awaited_bytes) == (self.arrivals, 0):
            self.arrived, self.phase = 0, 1 - self.phase


def run(cluster):
    while places := [(block, n) for block in cluster for n in sorted(set(block.position.tolist()) - {ENDED})]:
        assert any(block.advance(n) for block, n in places), (
            f"a deadlock at {[block.instructions[n] for block, n in places]}"
        )


class Block:
    def __init__(self, program, parameters, buffers, shared_bytes, threads, number, cluster):
        (self.instructions, self.labels), self.parameters, self.buffers = program, parameters, buffers
        self.shared = np.full(SHARED_START + shared_bytes, UNWRITTEN, np.uint8)
        self.position = np.zeros(threads, int)
        self.registers = {
            "%tid.x": np.arange(threads, dtype=np.uint64),
            "%ctaid.x": np.full(threads, number, np.uint64),
            "%clusterid.x": np.full(threads, number, np.uint64),
            "%cluster_ctarank": np.full(threads, len(cluster), np.uint64),
        }
        self.mbarriers, self.cluster, self.at_cluster_barrier = {}, cluster, 0

    def advance(self, position):
        """Runs the threads there up to a branch, or until they have to wait. Says whether any moved."""
        start, threads = position, np.flatnonzero(self.position == position)
        while len(going := self.ready(self.instructions[position], threads)):
            self.position[threads], threads = position, going
            words, operands, guard, is_negated, has_effect = self.instructions[position]
            self.threads = threads
            if guard:
                self.threads = threads[self.read(guard, "pred") != is_negated]
            position += 1
            if words[0] in ("bra", "ret"):
                self.position[threads] = position
                self.position[self.threads] = self.labels[operands[0]] if operands else ENDED
                return True
            if has_effect and len(self.threads):
                getattr(self, f"do_{words[0]}", self.do_arithmetic)(words, *operands)
        self.position[threads] = position
        return position != start

    def ready(self, instruction, threads):
        words, operands, self.threads = *instruction[:2], threads
        if words[:2] == ["mbarrier", "wait"]:
            phases = [self.mbarriers[address].phase for address in self.address(operands[0]).tolist()]
            return threads[self.read(operands[1], "u32") != phases]
        if words[:3] == ["barrier", "cluster", "wait"]:
            have_arrived = all(block.at_cluster_barrier == len(self.position) for block in self.cluster)
            return threads if have_arrived else threads[:0]
        if words[:2] == ["bar", "sync"] and operands[0].isdigit():  # The others only take turns.
            return threads if len(threads) == int(operands[1]) else threads[:0]
        if group := _TOGETHER.get(words[0]):
            return threads[np.bincount(threads // group)[threads // group] == group]
        return threads

    def read(self, operand, type):
        if operand in self.registers:
            return from_bits(self.registers[operand][self.threads], type)
        if operand.startswith("%"):
            number = -1  # LLVM leaves a register unset where its value is not used.
        elif "_param_" in operand:
            number = int(operand.rpartition("_")[2])
        elif operand[:2] in ("0f", "0d"):
            number = int(operand[2:], 16)
        else:
            number = SHARED_START if operand == "shared" else int(operand.rstrip("U"), 0)
        number = int(bool(number)) if type == "pred" else number % 2**64
        return from_bits(np.full(len(self.threads), number, np.uint64), type)

    def write(self, register, values):
        if register not in self.registers:
            self.registers[register] = np.zeros(len(self.position), np.uint64)
        self.registers[register][self.threads] = to_bits(values)

    def address(self, operand, type="s32"):
        base, _, offset = _listed(operand)[0].partition("+")
        return self.read(base, type).astype(np.int64) + int(offset or 0)

    def located(self, space, operand, size):
        """The memory that the threads access, and where each does."""
        if space == "shared":
            memory, addresses, first = self.shared, self.address(operand), SHARED_START
        else:
            addresses, first = self.address(operand, "s64"), 0
            (number,) = set((addresses >> BUFFER_SHIFT).tolist())
            memory, addresses = self.buffers[number - 1], addresses - (number << BUFFER_SHIFT)
        assert first <= addresses.min() and addresses.max() + size <= len(memory), "an access out of bounds"
        assert not (addresses % size).any(), "a misaligned access"
        return memory, addresses

    def in_groups(self, size):
        everyone = self.threads
        for self.threads in everyone.reshape(-1, size):
            yield

    def do_arithmetic(self, words, result, *sources):
        self.write(result, compute(words, lambda n, type: self.read(sources[n], type), len(sources)))

    def do_mov(self, words, result, source):
        results, sources = _listed(result), _listed(source)
        if len(results) == len(sources):
            return self.do_arithmetic(words, *results, *sources)
        bits = int(words[-1][1:])
        whole = np.stack([self.read(each, f"u{bits // len(sources)}") for each in sources], 1)
        for register, part in zip(results, whole.view(f"u{bits // 8 // len(results)}").T, strict=True):
            self.write(register, part)

    def do_prefetch(self, words, address):
        self.located("global", address, 1)

    def do_trap(self, words):
        raise IndexError("the kernel trapped")

    def do_bar(self, words, *operands):
        """`ready` has waited."""

    def do_barrier(self, words):
        self.at_cluster_barrier += len(self.threads) if words[2] == "arrive" else 0

    def do_mapa(self, words, result, address, rank):
        self.write(result, self.read(address, "u32") + (self.read(rank, "u32") + 1 << RANK_SHIFT))

    def do_ld(self, words, results, address):
        if words[1] == "param":
            number = self.parameters[self.address(address)[0]]
            return self.write(results, np.full(len(self.threads), number))
        size, registers = TYPES[words[-1]].itemsize, _listed(results)
        memory, addresses = self.located(words[1], address, size * len(registers))
        for n, register in enumerate(registers):
            self.write(
                register, tensor_units.elements(memory, addresses + n * size, size).view(TYPES[words[-1]])
            )

    def do_st(self, words, address, sources, signal=None):
        data = np.stack([self.read(each, words[-1]) for each in _listed(sources)], 1).view(np.uint8)
        if signal:
            rank, barrier = divmod(self.address(signal)[0], 1 << RANK_SHIFT)
            addresses = self.address(address) - (rank << RANK_SHIFT)
            self.cluster[rank - 1].shared[addresses[:, None] + np.arange(data.shape[1])] = data
            return self.cluster[rank - 1].mbarriers[barrier].count(more_bytes=-data.size)
        memory, addresses = self.located(words[1], address, data.shape[1])
        memory[addresses[:, None] + np.arange(data.shape[1])] = data

    def do_red(self, words, address, sources):
        assert "add" in words
        type, terms = TYPES[words[-1]], _listed(sources)
        memory, addresses = self.located("global", address, type.itemsize * len(terms))
        for n, term in enumerate(terms):
            np.add.at(memory.view(type), addresses // type.itemsize + n, self.read(term, words[-1]))

    def do_shfl(self, words, result, source, lane, *_):
        other, own = self.read(lane, "u32") % 32, np.arange(len(self.threads))
        self.write(
            result, self.read(source, "u32")[own ^ other if words[2] == "bfly" else own // 32 * 32 + other]
        )

    def do_elect(self, words, results, _):
        self.write(results.partition("|")[2], self.threads % 32 == 0)

    def do_mbarrier(self, words, *operands):
        if words[1] == "init":
            self.mbarriers[int(self.address(operands[0])[0])] = _MBarrier(int(operands[1]))
        elif words[1] == "arrive":
            for address in self.address(operands[1]).tolist():
                rank, address = divmod(address, 1 << RANK_SHIFT)
                block = self.cluster[rank - 1] if rank else self
                block.mbarriers[address].count(1, int(operands[2]) if "expect_tx" in words else 0)

    def do_cp(self, words, *operands):
        if words[2] == "mbarrier":
            self.do_mbarrier(["mbarrier", "arrive"], "_", *operands)
        elif words[1] == "reduce":
            number, *start = (self.read(each, "s32").item() for each in _listed(operands[0]))
            self.parameters[number].move(
                start, self.shared, self.address(operands[1]).item(), False, adds=True
            )
        elif words[2] == "bulk":
            self.move_box(words[5] != "global", *operands)
        else:
            size, reads = int(operands[2]), self.read(operands[3], "u32") != 0
            places = self.located("shared", operands[0], size)[1][:, None] + np.arange(size)
            self.shared[places], self.threads = 0, self.threads[reads]
            if reads.any():
                memory, addresses = self.located("global", operands[1], size)
                self.shared[places[reads]] = memory[addresses[:, None] + np.arange(size)]

    def move_box(self, loads, destination, source, signal=None, receivers=None):
        here, there = (destination, source) if loads else (source, destination)
        number, *start = (self.read(each, "s32").item() for each in _listed(there))
        mask = self.read(receivers, "u16").item() if receivers else 1 << self.cluster.index(self)
        for block in (block for rank, block in enumerate(self.cluster) if mask >> rank & 1):
            moved = self.parameters[number].move(start, block.shared, self.address(here).item(), loads)
            if signal:
                block.mbarriers[self.address(signal).item()].count(more_bytes=-moved)

    def do_ldmatrix(self, words, results, address):
        for _ in self.in_groups(32):
            matrices = tensor_units.load_matrices(self.shared, self.address(address), "trans" in words)
            for register, matrix in zip(_listed(results), matrices, strict=True):
                self.write(register, matrix)

    def fragments(self, operand, type, row_blocks):
        return tensor_units.from_fragments([self.read(x, "u32") for x in _listed(operand)], type, row_blocks)

    def accumulate(self, results, earlier, product, type):
        terms = tensor_units.to_accumulators(product)
        for n, (register, term) in enumerate(zip(_listed(results), terms, strict=True)):
            total = term + (self.read(_listed(earlier)[n], type) if earlier else 0)
            self.write(register, total.astype(TYPES[type]))

    def do_mma(self, words, results, a, b, earlier):
        for _ in self.in_groups(32):
            product = self.fragments(a, words[-3], 2) @ self.fragments(b, words[-2], 1).T
            self.accumulate(results, earlier, product, words[-1])

    def do_wgmma(self, words, results, a, b, adds, *modifiers):
        n, (sums, *types) = int(re.search(r"n(\d+)", words[4])[1]), words[5:]
        assert set(modifiers[:2]) <= {"1"}
        transposed = [False, False, *(flag == "1" for flag in modifiers[2:])][-2:]

        def operand(text, rows, side):
            if text.startswith("{"):
                return self.fragments(text, types[side], 2)
            (descriptor,) = set(self.read(text, "u64").tolist())
            return tensor_units.described(self.shared, descriptor, rows, types[side], transposed[side])

        for _ in self.in_groups(128):
            self.accumulate(
                results, results if adds == "1" else None, operand(a, 64, 0) @ operand(b, n, 1).T, sums
            )
