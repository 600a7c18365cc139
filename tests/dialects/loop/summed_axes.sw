stepwell 1
# PASS: merge-summed-axes

# Five channels would fill little of a vector. Each group's mean is gathered once, ahead of the sum.
host.program @f (%x: f32[100, 8, 5]{40, 5, 1}, %mean: f32[8]{1}, %y: f32[8, 5]{5, 1}) {
  loop.nest {
    %s = loop.stage parallel(g < 8, c < 5) reduce(k < 100) with add {
      %0 = loop.load %x[k, g, c]
      %1 = loop.load %mean[g]
      %2 = sub %0, %1
      yield %2
    }
    loop.stage parallel(g < 8, c < 5) {
      %0 = loop.read %s
      loop.store %y[g, c], %0
    }
  }
  return
}
# CHECK: parallel(m < 40)
# CHECK: [m // 5]
