stepwell 1
# PASS: stage-prologue, fetch-with-tma, select-dots

# Two 4-bit weights share a byte. TMA brings the bytes, and the product takes the weights from registers.
tile.kernel @f (%w: u8[64, 256]{256, 1}, %x: f16[16, 512]{512, 1}, %y: f32[16, 64]{64, 1}) {schedule = {target = sm_90, rows = n, warps = 4, stages = 4, prologue_in_registers = true}} {
  tile.axis n < 64
  tile.axis m < 16
  tile.axis k < 64
  tile.axis xm < 16
  tile.axis xk < 64
  %zero = const 0.0 : f32<m, n>
  %four = const 4 : u8
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<m, n>) {
    %bytes = tile.load %w[256*n + 32*t + k // 2] : u8<k, n>
    %high = shr %bytes, %four
    %weights = cast %high to f16
    %0 = tile.copy %weights[n, k] : shared<f16, n, k>
    %1 = tile.load %x[512*xm + 64*t + xk] : f16<xk, xm>
    %2 = tile.copy %1[xm, xk] : shared<f16, m, k>
    %3 = tile.dot %0, %2, %partial
    yield %3
  }
  tile.store %y[64*m + n], %sum
}
# CHECK: gpu.fetch
# CHECK-NEXT: [n, k // 2] : u8<k, n>
# CHECK-NEXT: gpu.fence
# CHECK-NOT: tile.copy
# CHECK: gpu.wgmma
