stepwell 1
# PASS: simplify-tiles, hoist-invariants, fetch-with-tma, select-dots, load-during-products, stage-stores
# PASS: make-persistent, pipeline, overlap-products, copy-in-step, assign-layouts, split-spread-dots, vectorise
# PASS: copy-asynchronously, launch-early, load-ahead, place-barriers, allocate-shared

# TMA can address %w and %y. The rows of %x are picked by a remainder, so threads copy them.
tile.kernel @f (%x: f16[100, 512]{512, 1}, %w: f16[32, 512]{512, 1}, %y: f16[19200, 32]{32, 1}) grid(block < 300) {settled = [1], schedule = {target = sm_90, rows = i, warps = 4, stages = 4, resident_blocks = 132}} {
  tile.axis i < 64
  tile.axis j < 32
  tile.axis k < 64
  tile.axis xi < 64
  tile.axis xk < 64
  tile.axis wj < 32
  tile.axis wk < 64
  %zero = const 0 : f32<i, j>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %x[512*((64*block + xi) % 100) + 64*t + xk] : f16<xi, xk>
    %1 = tile.copy %0[xi, xk] : shared<f16, i, k>
    %2 = tile.load %w[512*wj + 64*t + wk] : f16<wj, wk>
    %3 = tile.copy %2[wj, wk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %narrow = cast %sum to f16
  tile.store %y[32*(64*block + i) + j], %narrow
}
# CHECK: tile.axis xk < 64 {layout = [(thread, 8, 1), (register, 8, 1)]}
# CHECK: gpu.mbarriers {count = 4, arrivals = 129
# CHECK: gpu.barrier
# CHECK-NEXT: gpu.start_next
# CHECK-NEXT: gpu.role {first_warp = 4, warps = 4}
# CHECK-NEXT: tile.for ahead < 4
# CHECK: gpu.tma_load
# CHECK: gpu.await_previous
# CHECK: tile.for visit
# CHECK: gpu.expect
# CHECK-NEXT: if 0 < t + 4*visit - 3
# CHECK-NEXT: gpu.copy_async
# CHECK-NEXT: gpu.arrive_after_copies
# CHECK: gpu.role {first_warp = 0, warps = 4}
# CHECK: gpu.wgmma %
# CHECK-NEXT: gpu.wgmma_wait 1
# CHECK-NEXT: if 0 <= t - 1 < 8
# CHECK: gpu.tma_drain
# CHECK-NEXT: gpu.barrier
# CHECK-NEXT: gpu.write
# CHECK-NEXT: gpu.fence
# CHECK-NEXT: gpu.barrier
# CHECK-NEXT: gpu.tma_store
