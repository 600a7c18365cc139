stepwell 1
# PASS: select-dots, skip-masks

# Only the last of the four steps reaches past column 100.
tile.kernel @f (%x: f16[64, 64]{64, 1}, %w: f16[128, 64]{64, 1}, %y: f32[64, 128]{128, 1}) {schedule = {target = sm_90, rows = i, warps = 4}} {
  tile.axis i < 64
  tile.axis j < 32
  tile.axis k < 64
  %zero = const 0 : f32<i, j>
  %none = const 0 : f32
  %0 = tile.load %x[64*i + k] : f16<i, k>
  %1 = tile.copy %0[i, k] : shared<f16, i, k>
  tile.for t < 4 {
    %2 = tile.load %w[64*(32*t + j) + k] : f16<j, k>
    %3 = tile.copy %2[j, k] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %zero
    %5 = masked %4 if 32*t + j < 100 else %none : f32<i, j>
    tile.store %y[128*i + 32*t + j], %5
  }
}
# CHECK: tile.for cut < min(max(0, 32*t - 68), 1)
# CHECK-NEXT: masked
