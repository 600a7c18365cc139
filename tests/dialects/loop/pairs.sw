stepwell 1
# PASS: split-pairs

# Each element is repeated. With an axis for the two copies, it is loaded once and nothing divides.
host.program @f (%x: f32[5, 16]{16, 1}, %y: f32[5, 32]{32, 1}) {
  loop.nest {
    loop.stage parallel(i < 5, j < 32) {
      %0 = loop.load %x[i, j // 2]
      loop.store %y[i, j], %0
    }
  }
  return
}
# CHECK: parallel(i < 5, pair < 16, half < 2)
# CHECK-NEXT: loop.load %0[i, pair]
# CHECK-NEXT: loop.store %1[i, half + 2*pair]
