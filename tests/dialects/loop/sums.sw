stepwell 1
# PASS: order-sums

# The factors are contiguous along `k`, so the three channels `c` become the outer loop.
host.program @f (%x: f32[3, 40]{40, 1}, %w: f32[8, 3, 16]{48, 16, 1}, %y: f32[8, 25]{25, 1}) {
  loop.nest {
    %s = loop.stage parallel(i < 8, j < 25) reduce(k < 16, c < 3) with add {
      %0 = loop.load %x[c, j + k]
      %1 = loop.load %w[i, c, k]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < 8, j < 25) {
      %0 = loop.read %s
      loop.store %y[i, j], %0
    }
  }
  return
}
# CHECK: reduce(c < 3, k < 16)
