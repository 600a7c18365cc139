stepwell 1
# PASS: fetch-with-tma, select-dots, make-persistent, stage-loads, pipeline

# The producer fetches the bias and the residual after the operands. The bias starts between two 16 bytes.
tile.kernel @f (%a: f16[4096, 512]{512, 1}, %b: f16[64, 512]{512, 1}, %bias: f32[67]{1}, %r: f32[4096, 64]{64, 1}, %c: f32[4096, 64]{64, 1}) grid(i_block < 32) {schedule = {target = sm_90, rows = i, warps = 8, stages = 4, resident_blocks = 8}} {
  tile.axis i < 128
  tile.axis j < 64
  tile.axis k < 64
  tile.axis ai < 128
  tile.axis ak < 64
  tile.axis bj < 64
  tile.axis bk < 64
  %zero = const 0.0 : f32<i, j>
  %residual = tile.load %r[8192*i_block + 64*i + j] : f32<i, j>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %a[65536*i_block + 512*ai + 64*t + ak] : f16<ai, ak>
    %1 = tile.copy %0[ai, ak] : shared<f16, i, k>
    %2 = tile.load %b[512*bj + 64*t + bk] : f16<bj, bk>
    %3 = tile.copy %2[bj, bk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %shift = tile.load %bias[j + 3] : f32<j>
  %shifted = add %sum, %shift
  %result = add %shifted, %residual
  tile.store %c[8192*i_block + 64*i + j], %result
}
# CHECK: box = [68, 1]
# CHECK: {slots = 2} : shared<f32, i, j>
# CHECK: gpu.role {first_warp = 8
# CHECK: tile.for t < 8
# CHECK: bytes 33040
# CHECK: gpu.role {first_warp = 0
# CHECK-NOT: tile.load
# CHECK: gpu.wgmma
# CHECK: [0, j + 3]
# CHECK: tile.store
# CHECK-NEXT: gpu.fence
# CHECK-NEXT: gpu.arrive
