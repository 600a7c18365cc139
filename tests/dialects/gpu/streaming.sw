stepwell 1
# PASS: assign-layouts, split-spread-dots, vectorise, launch-early, load-ahead, allocate-shared

# The weights load before the previous kernel ends. The terms of the dot lie in all 128 threads.
tile.kernel @f (%x: f16[1024]{1}, %w: f16[96, 1024]{1024, 1}, %y: f32[96]{1}) grid(row < 96) {settled = [1], schedule = {target = sm_90, warps = 4}} {
  tile.axis k < 1024
  %zero = const 0 : f32
  %0 = tile.load %x[k] : f16<k>
  %1 = tile.load %w[1024*row + k] : f16<k>
  %2 = tile.dot %0, %1, %zero
  tile.store %y[row], %2
}
# CHECK: {layout = [(thread, 128, 1), (register, 8, 1)]}
# CHECK: tile.load %1[k + 1024*row] {along = k, run = 8}
# CHECK-NEXT: gpu.await_previous
# CHECK: tile.load %0[k]
# CHECK: over k {exchange = 0}
