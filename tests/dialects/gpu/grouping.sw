stepwell 1
# PASS: fetch-with-tma, select-dots, group-products

# The second product does not need the first one's result, so it starts before that is waited for.
tile.kernel @f (%x: f16[64, 64]{64, 1}, %w: f16[64, 64]{64, 1}, %y: f32[64, 32]{32, 1}) {schedule = {target = sm_90, rows = i, warps = 4}} {
  tile.axis i < 64
  tile.axis j < 32
  tile.axis k < 64
  %zero = const 0 : f32<i, j>
  %0 = tile.load %x[64*i + k] : f16<i, k>
  %1 = tile.copy %0[i, k] : shared<f16, i, k>
  %2 = tile.load %w[64*j + k] : f16<j, k>
  %3 = tile.copy %2[j, k] : shared<f16, j, k>
  %4 = tile.dot %1, %3, %zero
  %5 = exp %4
  %6 = tile.load %w[64*j + k + 2048] : f16<j, k>
  %7 = tile.copy %6[j, k] : shared<f16, j, k>
  %8 = tile.dot %1, %7, %zero
  %9 = mul %5, %8
  tile.store %y[32*i + j], %9
}
# CHECK: gpu.wgmma %
# CHECK-NEXT: gpu.wgmma %
# CHECK-NEXT: gpu.wgmma_result
# CHECK-NEXT: exp
