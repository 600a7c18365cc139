stepwell 1
# PASS: fetch-with-tma, select-dots, pipeline, lag-products, wait-selectively, take-turns

# The second product of each step runs beside the `tanh` of the next.
tile.kernel @f (%x: f16[128, 64]{64, 1}, %u: f16[512, 64]{64, 1}, %v: f16[512, 64]{64, 1}, %y: f32[128, 64]{64, 1}) {schedule = {target = sm_90, rows = i, warps = 8, stages = 2, lag = true, take_turns = true}} {
  tile.axis i < 128
  tile.axis h < 64
  tile.axis k < 64
  tile.axis j < 64
  tile.axis row < 128
  tile.axis r < 64
  tile.axis c < 64
  %none = const 0.0 : f32<i, h>
  %zero = const 0.0 : f32<i, j>
  %0 = tile.load %x[64*row + c] : f16<row, c>
  %1 = tile.copy %0[row, c] : shared<f16, i, k>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %2 = tile.load %u[4096*t + 64*r + c] : f16<r, c>
    %3 = tile.copy %2[r, c] : shared<f16, h, k>
    %4 = tile.dot %1, %3, %none
    %5 = tanh %4
    %6 = cast %5 to f16
    %7 = tile.copy %6[i, h] : shared<f16, i, h>
    %8 = tile.load %v[4096*t + 64*r + c] : f16<r, c>
    %9 = tile.copy %8[r, c] : shared<f16, h, j>
    %10 = tile.dot %7, %9, %partial
    yield %10
  }
  tile.store %y[64*i + j], %sum
}
# CHECK: gpu.role {first_warp = 0, warps = 8}
# CHECK: tanh
# CHECK: gpu.pass_turn {opens = true}
# CHECK-NEXT: tile.for t1 < 7
# CHECK: gpu.take_turn
# CHECK-NEXT: gpu.wgmma %
# CHECK: gpu.wgmma %
# CHECK-NEXT: gpu.pass_turn
# CHECK-NEXT: {in_flight = 1}
# CHECK: tanh
# CHECK: gpu.wgmma_result
# CHECK: cast
# CHECK-NEXT: yield
# CHECK: gpu.wgmma %
