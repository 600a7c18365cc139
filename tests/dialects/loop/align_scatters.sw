stepwell 1
# PASS: align-scatters

host.program @f (%x: f32[40, 16]{16, 1}, %at: i64[40]{1}, %y: f32[16, 10]{10, 1}) {
  %sums = host.alloc : f32[16, 10]{10, 1}
  loop.nest {
    loop.stage parallel(i < 40, c < 16) {
      %0 = loop.load %at[i]
      bind %0 as t < 10
      %1 = loop.load %x[i, c]
      loop.store %sums[c, t], %1 with add
    }
  }
  loop.nest {
    loop.stage parallel(c < 16, j < 10) {
      %0 = loop.load %sums[c, j]
      loop.store %y[c, j], %0
    }
  }
  return
}
# CHECK: host.alloc : f32[16, 10]{1, 16}
