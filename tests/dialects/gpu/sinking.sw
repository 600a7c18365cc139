stepwell 1
# PASS: fetch-with-tma, select-dots, sink-epilogue

# The accumulator takes 128 registers of a thread, and the residual would take 128 more.
tile.kernel @f (%a: f16[128, 512]{512, 1}, %b: f16[256, 512]{512, 1}, %r: f32[128, 256]{256, 1}, %c: f32[128, 256]{256, 1}) {schedule = {target = sm_90, rows = i, warps = 8, stages = 4}} {
  tile.axis i < 128
  tile.axis j < 256
  tile.axis k < 64
  tile.axis ai < 128
  tile.axis ak < 64
  tile.axis bj < 256
  tile.axis bk < 64
  %residual = tile.load %r[256*i + j] : f32<i, j>
  %negated = neg %residual
  %zero = const 0.0 : f32<i, j>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %a[512*ai + 64*t + ak] : f16<ai, ak>
    %1 = tile.copy %0[ai, ak] : shared<f16, i, k>
    %2 = tile.load %b[512*bj + 64*t + bk] : f16<bj, bk>
    %3 = tile.copy %2[bj, bk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %result = add %negated, %sum
  tile.store %c[256*i + j], %result
}
# CHECK: gpu.wgmma %
# CHECK: tile.load
# CHECK-NEXT: neg
# CHECK-NEXT: add
