stepwell 1
# PASS: spread-statistics

# The groups and their five channels become one axis, along which a copy repeats each mean.
host.program @f (%x: f32[100, 8, 5]{40, 5, 1}, %mean: f32[8]{1}, %y: f32[100, 8, 5]{40, 5, 1}) {
  loop.nest {
    %m = loop.stage parallel(g < 8) {
      %0 = loop.load %mean[g]
      yield %0
    }
    loop.stage parallel(p < 100, g < 8, c < 5) {
      %0 = loop.load %x[p, g, c]
      %1 = loop.read %m
      %2 = sub %0, %1
      loop.store %y[p, g, c], %2
    }
  }
  return
}
# CHECK: host.alloc : f32[40]
# CHECK: [m // 5]
# CHECK: parallel(p < 100, m < 40)
# CHECK-NOT: loop.read
