stepwell 1
# PASS: fetch-with-tma, select-dots, prefetch-epilogue, form-clusters, make-persistent, pipeline, hand-over-registers

# Two blocks with neighbouring rows take turns to fetch the right operand for both.
tile.kernel @f (%a: f16[4096, 512]{512, 1}, %b: f16[128, 512]{512, 1}, %r: f32[4096, 128]{128, 1}, %c: f32[4096, 128]{128, 1}) grid(i_block < 32) {schedule = {target = sm_90, rows = i, warps = 8, stages = 4, resident_blocks = 8, registers = 232, cluster = i}} {
  tile.axis i < 128
  tile.axis j < 128
  tile.axis k < 64
  tile.axis ai < 128
  tile.axis ak < 64
  tile.axis bj < 128
  tile.axis bk < 64
  %zero = const 0.0 : f32<i, j>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %a[65536*i_block + 512*ai + 64*t + ak] : f16<ai, ak>
    %1 = tile.copy %0[ai, ak] : shared<f16, i, k>
    %2 = tile.load %b[512*bj + 64*t + bk] : f16<bj, bk>
    %3 = tile.copy %2[bj, bk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %residual = tile.load %r[16384*i_block + 128*i + j] : f32<i, j>
  %result = add %sum, %residual
  tile.store %c[16384*i_block + 128*i + j], %result
}
# CHECK: grid(block < 4)
# CHECK: gpu.cluster rank < 2
# CHECK: gpu.mbarriers {count = 4, arrivals = 16}
# CHECK: gpu.role {first_warp = 8, warps = 1, registers = 40}
# CHECK: 256*i_pair + 128*rank] ->
# CHECK-NEXT: {multicast = true}
# CHECK: gpu.tma_prefetch
# CHECK: tile.for drained < 4
# CHECK: gpu.role {first_warp = 0, warps = 8, registers = 232}
# CHECK: {cluster = true}
