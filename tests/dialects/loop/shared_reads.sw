stepwell 1
# PASS: fuse-reductions, fuse-columns

# The two sums along rows become one nest. The sum down columns joins them, and leaves partial sums.
host.program @f (%x: f32[4096, 256]{256, 1}, %a: f32[4096]{1}, %b: f32[4096]{1}, %c: f32[256]{1}) {
  loop.nest {
    %s = loop.stage parallel(i < 4096) reduce(j < 256) with add {
      %0 = loop.load %x[i, j]
      yield %0
    }
    loop.stage parallel(i < 4096) {
      %0 = loop.read %s
      loop.store %a[i], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(i < 4096) reduce(j < 256) with add {
      %0 = loop.load %x[i, j]
      %1 = mul %0, %0
      yield %1
    }
    loop.stage parallel(i < 4096) {
      %0 = loop.read %s
      loop.store %b[i], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(j < 256) reduce(i < 4096) with add {
      %0 = loop.load %x[i, j]
      yield %0
    }
    loop.stage parallel(j < 256) {
      %0 = loop.read %s
      loop.store %c[j], %0
    }
  }
  return
}
# CHECK: host.alloc : f32[512, 256]
# CHECK: loop.store %1[8*p + p1]
# CHECK-NOT: loop.nest
# CHECK: loop.store %2[8*p + p1]
# CHECK-NOT: loop.nest
# CHECK: parallel(p < 512, j < 256) reduce(p1 < 8)
# CHECK: loop.nest
# CHECK: parallel(j < 256) reduce(p2 < 512)
