"""A tile kernel as an LLVM module for NVPTX. The GPU dialect's own ops are translated here.

The kernel's parameters are its sizes, its buffers and then its tensor maps.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from llvmlite import ir

from stepwell.backends.cuda import ptx
from stepwell.backends.cuda.mma import ProductEmitter
from stepwell.backends.cuda.sorting import Sorter
from stepwell.backends.llvm.code import I1, I8, I16, I32, I64, VOID, Code, Register
from stepwell.backends.llvm.tiles import Point
from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu import swizzle
from stepwell.dialects.gpu.persistent import grid_position, output_tile_symbol
from stepwell.dialects.gpu.registers import entry_registers
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.targets.gpu import WARPGROUP, Feature
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.layout import WARP

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
SPARE_BARRIER = 15
"""The last of the hardware's named barriers, which no role uses."""
FIRST_TURN_BARRIER = 8
"""From here on, each warpgroup that takes turns has a named barrier."""


def emit_kernel(kernel: tile.Kernel) -> ir.Module:
    module = ir.Module(kernel.label)
    maps = kernel.body.find(gpu.TensorMap)
    by_value = ir.ArrayType(I8, TENSOR_MAP_BYTES).as_pointer()
    parameters = (
        [I64] * len(kernel.sizes) + [ptx.GLOBAL] * len(kernel.body.arguments) + [by_value] * len(maps)
    )
    code = Code(module, kernel.label, VOID, parameters)
    code.function.calling_convention = "ptx_kernel"
    # llvmlite lists no attributes with values. These tell the assembler how many registers it may use.
    if kernel.schedule.occupancy > 1 or any(role.registers for role in kernel.body.find(gpu.Role)):
        set.add(code.function.attributes, f'"nvvm.minctasm"="{kernel.schedule.occupancy}"')
    set.add(code.function.attributes, f'"nvvm.maxntid"="{gpu.block_warps(kernel) * WARP}"')
    if (blocks := gpu.cluster_size(kernel)) > 1:
        set.add(code.function.attributes, f'"nvvm.cluster_dim"="{blocks},1,1"')
    _KernelEmitter(kernel, code).emit(maps)
    return module


PRODUCER_NAP_NS = 200
"""Without `try_wait` a wait spins. A producer mostly waits, and would use power that the products need."""
FIRST_PTX_WITH_LOCAL_TMA = (8, 6)
"""From here a TMA load can name the block's own shared memory. Naming the cluster's is slow on `sm_120`."""


class _KernelEmitter(ProductEmitter):
    def emit(self, maps: list[gpu.TensorMap]) -> None:
        code, kernel, parameters = self.code, self.kernel, iter(self.code.function.args)
        for size in kernel.sizes:
            self.indices.bind(size, next(parameters))
        self.handles.update(zip(kernel.body.arguments, parameters, strict=False))
        for n, tensor_map in enumerate(maps, len(code.function.args) - len(maps)):
            code.function.args[n].add_attribute("byval")
            code.function.args[n].attributes.align = TENSOR_MAP_ALIGNMENT
            # Naming the parameter keeps LLVM from copying it to local memory, where TMA could not read it.
            text = f"{{ mov.b64 $0, {kernel.label}_param_{n}; cvta.param.u64 $0, $0; }}"
            (self.handles[tensor_map.result],) = ptx.instruction(code, text, results=[I64], pure=True)
        number = self.special("clusterid.x" if gpu.rank_of(kernel) else "ctaid.x")
        self.indices.bind(output_tile := output_tile_symbol(kernel), number)
        for axis, index in grid_position(kernel, output_tile).items():
            self.indices.bind(axis, self.indices.value(index, self.indices.type_for(axis)))
        thread = self.special("tid.x")
        # The shuffle tells the assembler that the number is uniform across the warp.
        warp = ptx.shuffle(code, "idx", code.lshr(thread, I32(5)), DType.I32, I32(0))
        self.enter_group(thread, warp, gpu.block_warps(kernel), barrier=0)
        for tensor_map in maps:
            ptx.instruction(
                code, "prefetch.tensormap [$0];", self.handles[tensor_map.result], when=self.elected()
            )
        self.region(kernel.body)
        code.ret_void()

    def special(self, name: str) -> Register:
        return self.code.external(f"llvm.nvvm.read.ptx.sreg.{name}", I32)

    def elected(self) -> Register:
        """Always the same thread. Without an election, the assembler wraps each use of TMA in a loop."""
        if not self.target.has(Feature.ELECT):
            return self.code.icmp_unsigned("==", self.thread_number, I32(0))
        (leads,) = ptx.instruction(self.code, "elect.sync _|$0, -1;", results=[I1])
        if self.thread_count == WARP:
            return leads
        return self.code.and_(leads, self.code.icmp_unsigned("==", self.warp_number, I32(0)))

    def op(self, op: Op) -> None:
        code = self.code
        match op:
            case gpu.Role():
                self.role(op)
            case gpu.FirstWarp(body):
                with self.only_warps(0, 1, SPARE_BARRIER):
                    self.region(body)
            case gpu.StartNext():
                ptx.instruction(code, "griddepcontrol.launch_dependents;")
            case gpu.AwaitPrevious():
                ptx.instruction(code, "griddepcontrol.wait;")
            case gpu.Cluster(rank):
                self.indices.bind(rank, self.special("cluster.ctarank"))
            case gpu.Barrier(cluster=True):
                ptx.instruction(code, "fence.mbarrier_init.release.cluster;")
                ptx.instruction(code, "barrier.cluster.arrive.relaxed.aligned;")
                ptx.instruction(code, "barrier.cluster.wait.aligned;")
                self.barrier()
            case gpu.Barrier():
                self.barrier()
            case gpu.TakeTurn() | gpu.PassTurn():
                self.turn(op)
            case gpu.Fence():
                if self.target.has(Feature.TMA):
                    ptx.instruction(code, "fence.proxy.async.shared::cta;")
            case gpu.Counter():
                self.handles[op.result] = code.stack(I32)
                code.store(I32(0), self.handles[op.result])
            case gpu.Count(counter, symbol, step):
                self.indices.bind(symbol, code.load(self.handles[counter], typ=I32))
                code.store(self.wrapped(symbol + step, symbol.size), self.handles[counter])
            case gpu.Allocate(_, _, offset):
                op.require(offset is not None, "has no offset")
                self.handles[op.result] = offset
            case gpu.Slot(ring, index):
                self.handles[op.result] = self.handles[ring] + index * swizzle.slot_bytes(
                    gpu.shared_type(ring)
                )
            case gpu.Read(_, _, _, type):
                run_type, size = self.run_type(type.dtype, op.run), op.run * type.dtype.bytes
                runs = self.runs(type.axes, op.along, op.run)
                loaded = [
                    (run, code.load(self.element_address(op, run[0]), typ=run_type, align=size))
                    for run in runs
                ]
                self.define(op.results, self.unpacked(op.result, loaded))
            case gpu.Write(_, _, _, x):
                with code.when(self.is_first_holder(x.axes)), self.sparing_registers(op):
                    for run in self.runs(x.axes, op.along, op.run):
                        code.store(
                            self.packed(x, run),
                            self.element_address(op, run[0]),
                            align=op.run * x.dtype.bytes,
                        )
            case gpu.ReduceScatter():
                self.define(op.results, self.reduce_scatter(op))
            case gpu.CopyAsync():
                self.copy_async(op)
            case gpu.TmaPrefetch():
                self.prefetch(op)
            case gpu.MBarriers() | gpu.Wait() | gpu.Arrive() | gpu.ArriveAfterCopies() | gpu.Expect():
                self.mbarrier(op)
            case gpu.TmaLoad() | gpu.TmaStore():
                self.tma(op)
            case gpu.TmaDrain():
                ptx.instruction(code, "cp.async.bulk.wait_group.read 0;", when=self.elected())
            case gpu.Accumulator(x):
                self.define(op.results, self.registers(x))
            case gpu.Mma():
                self.mma(op)
            case gpu.Wgmma():
                self.wgmma(op)
            case gpu.WgmmaWait(in_flight):
                ptx.instruction(code, f"wgmma.wait_group.sync.aligned {in_flight};")
            case gpu.WgmmaResult(accumulator, in_flight):
                self.define(op.results, self.finished(accumulator, in_flight=in_flight))
            case tile.For(counter) if any(isinstance(x.type, gpu.Pending) for x in op.results):
                # If a path around the loop joined ahead of the wait, the assembler would serialise `wgmma`.
                if (has_steps := self.indices.is_less(0, counter.size)) is None:
                    super().op(op)
                else:
                    paths = partial(self.finished_loop, op), partial(self.registers, *op.initial)
                    self.define(op.results, code.either(has_steps, *paths))
            case tile.For() if not op.body.find(gpu.Wgmma):
                with self.sparing_registers(op):
                    super().op(op)
            case tile.Sort():
                self.define(op.results, Sorter(self, op).run())
            case gpu.TensorMap():
                pass
            case _:
                super().op(op)

    def finished(self, *accumulators: Value, in_flight: int = 0) -> list[Register]:
        """Passing through the instruction keeps every use of the registers behind it."""
        held = self.registers(*accumulators)
        return ptx.instruction(self.code, f"wgmma.wait_group.sync.aligned {in_flight};", updates=held)

    def finished_loop(self, loop: tile.For) -> list[Register]:
        super().op(loop)
        return self.finished(*loop.results)

    def wrapped(self, index: Index, size: Index) -> Register:
        """`index % size`, for an index below twice the size."""
        if isinstance(size, int) and size.bit_count() == 1:
            return self.integer(index % size)
        wraps = self.code.icmp_signed(">=", self.integer(index), self.integer(size))
        return self.code.select(wraps, self.integer(index - size), self.integer(index))

    def role(self, op: gpu.Role) -> None:
        barrier = self.kernel.body.find(gpu.Role).index(op) + 1
        at_entry = entry_registers(gpu.block_warps(self.kernel), self.kernel.schedule)
        with self.only_warps(op.first_warp, op.occupied_warps, barrier):
            if op.registers:
                change = "inc" if op.registers > at_entry else "dec"
                ptx.instruction(self.code, f"setmaxnreg.{change}.sync.aligned.u32 {op.registers};")
            with self.only_warps(0, op.warps, barrier) if op.warps < op.occupied_warps else nullcontext():
                self.region(op.body)
            self.code.ret_void()

    def turn(self, op: gpu.TakeTurn | gpu.PassTurn) -> None:
        """Two warpgroups meet at each barrier: the one that waits there, and the one before it."""
        code, count, meeting = self.code, self.thread_count // (WARPGROUP * WARP), 2 * WARPGROUP * WARP
        own = code.udiv(self.warp_number, I32(WARPGROUP))
        if isinstance(op, gpu.TakeTurn):
            ptx.instruction(code, f"bar.sync $0, {meeting};", code.add(own, I32(FIRST_TURN_BARRIER)))
            return
        is_last = code.icmp_unsigned("==", own, I32(count - 1))
        following = code.select(is_last, I32(FIRST_TURN_BARRIER), code.add(own, I32(FIRST_TURN_BARRIER + 1)))
        ptx.instruction(code, f"bar.arrive $0, {meeting};", following, when=is_last if op.opens else None)

    @contextmanager
    def only_warps(self, first: int, count: int, barrier: int) -> Iterator[None]:
        code = self.code
        group = self.thread_number, self.warp_number, self.thread_count // WARP, self.barrier_number
        warp = code.sub(self.warp_number, I32(first))
        with code.when(code.icmp_unsigned("<", warp, I32(count))):
            self.enter_group(code.sub(self.thread_number, I32(first * WARP)), warp, count, barrier)
            yield
        self.enter_group(*group)

    @contextmanager
    def sparing_registers(self, op: Op) -> Iterator[None]:
        """A loop of products that also writes shared memory has no registers for hoisted addresses."""
        thread, loop = self.thread, next(op.ancestors())
        if isinstance(loop, tile.For) and loop.initial and all(map(loop.body.find, (gpu.Wgmma, gpu.Write))):
            (number,) = ptx.instruction(self.code, "mov.b32 $0, $1;", self.thread_number, results=[I32])
            self.thread = Symbol(f"{thread} as {number.name}", thread.size)
            self.indices.bind(self.thread, number)
        yield
        self.thread = thread

    def element_address(self, op: gpu.SharedAccess | gpu.CopyAsync, point: Point) -> Register:
        return self.shared_pointer(op.matrix, *self.at((op.row, op.column), point))

    def mbarrier(
        self, op: gpu.MBarriers | gpu.Wait | gpu.Arrive | gpu.ArriveAfterCopies | gpu.Expect
    ) -> None:
        code = self.code
        if isinstance(op, gpu.MBarriers):
            op.require(op.offset is not None, "has no offset")
            self.handles[op.result] = op.offset
            with code.when(self.elected()):
                for n in range(op.count):
                    address = self.shared_address(op.result, 8 * n)
                    ptx.instruction(code, f"mbarrier.init.shared::cta.b64 [$0], {op.arrivals};", address)
                if self.kernel.body.find(gpu.TmaLoad):
                    ptx.instruction(code, "fence.proxy.async.shared::cta;")
            return
        address = self.shared_address(op.barriers, 8 * op.index)
        # One lane may signal for its warp, so the warp converges first. `mma.sync` has already done that.
        if isinstance(op, gpu.Arrive | gpu.Expect) and not isinstance(op.previous, gpu.Mma):
            ptx.instruction(code, "bar.warp.sync -1;")
        match op:
            case gpu.Wait(_, _, parity):
                spins = not self.target.has(Feature.TRY_WAIT)
                test = "test_wait" if spins else "try_wait"
                attempt = f"mbarrier.{test}.parity.shared::cta.b64 done, [$0], $1;"
                roles = (role for role in op.ancestors() if isinstance(role, gpu.Role))
                if spins and any(role.first_warp for role in roles):
                    attempt += f" @!done nanosleep.u32 {PRODUCER_NAP_NS};"
                text = f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}"
                ptx.instruction(code, text, address, self.integer(parity))
            case gpu.Arrive(_, _, mask, cluster=True):  # One lane for each block.
                blocks = gpu.cluster_size(self.kernel)
                active = code.all_of([self.has_no_bits(WARP - blocks), self.indices.holds(mask)])
                remote = self.in_block(self.thread % blocks, address)
                ptx.instruction(code, "mbarrier.arrive.shared::cluster.b64 _, [$0];", remote, when=active)
            case gpu.Arrive(_, _, mask, each_thread):
                first_lane = None if each_thread else self.has_no_bits(WARP - 1)
                active = code.all_of([first_lane, self.indices.holds(mask)])
                ptx.instruction(code, "mbarrier.arrive.shared::cta.b64 _, [$0];", address, when=active)
            case gpu.ArriveAfterCopies():
                ptx.instruction(code, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", address)
            case gpu.Expect(_, _, expected):
                text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {expected};"
                ptx.instruction(code, text, address, when=self.elected())

    def in_block(self, rank: Index, address: Register) -> Register:
        """The same place in the shared memory of another block of the cluster."""
        text = "mapa.shared::cluster.u32 $0, $1, $2;"
        return ptx.instruction(self.code, text, address, self.integer(rank), results=[I32], pure=True)[0]

    def reduce_scatter(self, op: gpu.ReduceScatter) -> list[Register]:
        """The parts have one layout, so a thread trades only with its namesakes, four terms at a time."""
        code, rank, dtype = self.code, gpu.rank_of(self.kernel), op.x.dtype
        assert rank is not None and op.exchange is not None
        blocks, points = tile.width(rank), list(self.points(op.result.axes))
        quads, barrier = len(points) // 4, self.shared_address(op.barrier)
        inbox = code.element_at(self.shared, self.integer(op.exchange + 16 * self.thread), I8)

        def terms(owner: int) -> list[Register]:
            start = owner * tile.width(op.part)
            return [self.register(op.x, point | {op.along: start + point[op.part]}) for point in points]

        def place(distance: Index, quad: int) -> Index:
            return 16 * self.thread_count * (quads * (distance - 1) + quad)

        self.mbarrier(gpu.Expect(op.barrier, 0, op.received_bytes))
        send = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        send += f" [$0], {ptx.listed(2, 4)}, [$1];"
        sums = terms(0)
        for owner in range(blocks):
            is_own = code.icmp_unsigned("==", self.integer(rank), I32(owner))
            sums = [code.select(is_own, *pair) for pair in zip(terms(owner), sums, strict=True)]
            words = [code.bitcast(x, I32) for x in terms(owner)]
            start = code.add(
                code.ptrtoint(inbox, I32), self.integer(place((rank + blocks - owner) % blocks, 0))
            )
            with code.when(code.not_(is_own)):
                there, signal = self.in_block(owner, start), self.in_block(owner, barrier)
                for n in range(quads):
                    address = code.add(there, I32(place(1, n)))
                    ptx.instruction(code, send, address, signal, *words[4 * n : 4 * n + 4])
        self.mbarrier(gpu.Wait(op.barrier, 0, 0))
        for distance in range(1, blocks):
            addresses = (code.element_at(inbox, place(distance, n), I8) for n in range(quads))
            loaded = (code.load(address, typ=self.run_type(dtype, 4), align=16) for address in addresses)
            received = [x for quad in loaded for x in code.lanes_of(quad)]
            sums = [self.combined(Combiner.ADD, dtype, pair) for pair in zip(sums, received, strict=True)]
        return sums

    def copy_async(self, op: gpu.CopyAsync) -> None:
        code, size = self.code, op.run * op.buffer.dtype.bytes
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        for first, *_ in self.runs(op.axes, op.along, op.run):
            inside = self.indices.holds(self.at(op.bounds, first))
            read = I32(size) if inside is None else code.select(inside, I32(size), I32(0))
            target = code.ptrtoint(self.element_address(op, first), I32)
            ptx.instruction(
                code, text, target, self.address(op, first), read, when=self.is_first_holder(op.axes)
            )

    def prefetch(self, op: gpu.TmaPrefetch) -> None:
        described, rank = op.map.defined_by(gpu.TensorMap), len(op.start)
        assert described is not None
        text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [$0, {ptx.listed(1, rank)}];"
        with self.code.when(self.code.all_of([self.elected(), self.indices.holds(op.mask)])):
            for column in range(0, op.columns, described.box[0]):
                start = map(self.integer, (op.start[0] + column, *op.start[1:]))
                ptx.instruction(self.code, text, self.handles[op.map], *start)

    def tma(self, op: gpu.TmaLoad | gpu.TmaStore) -> None:
        """One instruction for each panel of the matrix."""
        matrix, rank = gpu.shared_type(op.matrix), len(op.start)
        adds = isinstance(op, gpu.TmaStore) and op.adds
        opcode, box = (
            f"cp{'.reduce' if adds else ''}.async.bulk.tensor.{rank}d",
            f"[$1, {ptx.listed(2, rank)}]",
        )
        is_asked = self.indices.holds(op.mask) if isinstance(op, gpu.TmaLoad) else None
        with self.code.when(self.code.all_of([self.elected(), is_asked])):
            for column in range(0, tile.width(matrix.columns), swizzle.panel_columns(matrix)):
                panel = self.shared_address(op.matrix, swizzle.plain_offset(matrix, 0, column))
                operands = [
                    panel,
                    self.handles[op.map],
                    *map(self.integer, (op.start[0] + column, *op.start[1:])),
                ]
                if isinstance(op, gpu.TmaLoad):
                    is_local = self.target.ptx_version >= FIRST_PTX_WITH_LOCAL_TMA and not op.multicast
                    text = f"{opcode}.shared::{'cta' if is_local else 'cluster'}.global"
                    text += f".mbarrier::complete_tx::bytes{'.multicast::cluster' if op.multicast else ''}"
                    text += f" [$0], {box}, [${rank + 2}]"
                    operands.append(self.shared_address(op.barriers, 8 * op.index))
                    if op.multicast:
                        text += f", ${rank + 3}"
                        operands.append(I16((1 << gpu.cluster_size(self.kernel)) - 1))
                    ptx.instruction(self.code, f"{text};", *operands)
                else:
                    text = f"{opcode}.global.shared::cta{'.add' if adds else ''}.bulk_group {box}, [$0];"
                    ptx.instruction(self.code, text, *operands)
            if isinstance(op, gpu.TmaStore):
                ptx.instruction(self.code, "cp.async.bulk.commit_group;")
