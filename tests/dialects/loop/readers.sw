stepwell 1
# PASS: fuse-readers

# Both results are made in one pass over their input.
host.program @f (%x: f32[512, 256]{256, 1}) {
  %squares = host.alloc : f32[512, 256]{256, 1}
  loop.nest {
    loop.stage parallel(i < 512, j < 256) {
      %0 = loop.load %x[i, j]
      %1 = mul %0, %0
      loop.store %squares[i, j], %1
    }
  }
  %doubles = host.alloc : f32[512, 256]{256, 1}
  loop.nest {
    loop.stage parallel(n < 131072) {
      %0 = loop.load %x[n // 256, n % 256]
      %1 = add %0, %0
      loop.store %doubles[n // 256, n % 256], %1
    }
  }
  return %squares, %doubles
}
# CHECK: loop.nest
# CHECK: mul
# CHECK-NOT: loop.nest
# CHECK: loop.stage parallel(i < 512, j < 256)
# CHECK: add
