stepwell 1
# PASS: select-dots, pipeline, copy-in-step, assign-layouts, vectorise, copy-asynchronously, batch-loads

# The producer must negate %x, so it cannot copy it asynchronously. It loads three steps before it fills a slot.
tile.kernel @f (%x: f16[64, 384]{384, 1}, %w: f16[32, 384]{384, 1}, %y: f32[64, 32]{32, 1}) {schedule = {target = sm_80, rows = i, warps = 4, stages = 4}} {
  tile.axis i < 64
  tile.axis j < 32
  tile.axis k < 64
  tile.axis xi < 64
  tile.axis xk < 64
  tile.axis wj < 32
  tile.axis wk < 64
  %zero = const 0 : f32<i, j>
  %sum = tile.for t < 6 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %x[384*xi + 64*t + xk] : f16<xi, xk>
    %wide = cast %0 to f32
    %negated = neg %wide
    %narrow = cast %negated to f16
    %1 = tile.copy %narrow[xi, xk] : shared<f16, i, k>
    %2 = tile.load %w[384*wj + 64*t + wk] : f16<wj, wk>
    %3 = tile.copy %2[wj, wk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  tile.store %y[32*i + j], %sum
}
# CHECK: tile.for t_turn < 2
# CHECK-NEXT: tile.load
# CHECK-NEXT: tile.load
# CHECK-NEXT: tile.load
# CHECK: gpu.wait
