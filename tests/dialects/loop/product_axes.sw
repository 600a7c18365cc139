stepwell 1
# PASS: merge-product-axes

# Rows of seven positions would leave most of a product's tile empty.
host.program @f (%x: f32[9, 9, 32]{288, 32, 1}, %w: f32[32, 16]{16, 1}, %y: f32[7, 7, 16]{112, 16, 1}) {
  loop.nest {
    %s = loop.stage parallel(i < 7, j < 7, n < 16) reduce(k < 32) with add {
      %0 = loop.load %x[i, j, k]
      %1 = loop.load %w[k, n]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < 7, j < 7, n < 16) {
      %0 = loop.read %s
      loop.store %y[i, j, n], %0
    }
  }
  return
}
# CHECK: parallel(m < 49, n < 16)
# CHECK: [m // 7, m % 7, k]
