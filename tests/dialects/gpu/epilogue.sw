stepwell 1
# PASS: fetch-with-tma, select-dots, stage-epilogue, make-persistent, pipeline, copy-in-step, hand-over-epilogue

tile.kernel @f (%a: f16[4096, 512]{512, 1}, %b: f16[128, 512]{512, 1}, %c: f16[4096, 128]{128, 1}) grid(place_of_rows < 64) {schedule = {target = sm_90, rows = i, warps = 4, stages = 4, resident_blocks = 8, finishing_warps = 4}} {
  tile.axis i < 64
  tile.axis j < 128
  tile.axis k < 64
  tile.axis ai < 64
  tile.axis ak < 64
  tile.axis bj < 128
  tile.axis bk < 64
  %zero = const 0.0 : f32<i, j>
  %sum = tile.for t < 8 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %a[32768*place_of_rows + 512*ai + 64*t + ak] : f16<ai, ak>
    %1 = tile.copy %0[ai, ak] : shared<f16, i, k>
    %2 = tile.load %b[512*bj + 64*t + bk] : f16<bj, bk>
    %3 = tile.copy %2[bj, bk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %rounded = cast %sum to f16
  %wide = cast %rounded to f32
  %activated = tanh %wide
  %result = cast %activated to f16
  tile.store %c[8192*place_of_rows + 128*i + j], %result
}
# CHECK: gpu.role {first_warp = 8, warps = 1}
# CHECK: gpu.role {first_warp = 4, warps = 4}
# CHECK: gpu.wait
# CHECK: tile.for i_step < 4
# CHECK: gpu.read
# CHECK: tanh
# CHECK: tile.store
# CHECK: gpu.arrive
# CHECK: gpu.role {first_warp = 0, warps = 4}
# CHECK: gpu.wgmma %
# CHECK-NOT: tanh
# CHECK: gpu.write
# CHECK-NEXT: gpu.arrive
