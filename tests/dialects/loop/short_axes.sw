stepwell 1
# PASS: merge-short-axes

# Rows of three would leave most threads idle. Only the small buffer needs a division.
host.program @f (%x: f32[100, 3]{3, 1}, %bias: f32[3]{1}, %y: f32[100, 3]{3, 1}) {
  loop.nest {
    loop.stage parallel(i < 100, j < 3) {
      %0 = loop.load %x[i, j]
      %1 = loop.load %bias[j]
      %2 = add %0, %1
      loop.store %y[i, j], %2
    }
  }
  return
}
# CHECK: parallel(m < 300)
# CHECK: [m % 3]
