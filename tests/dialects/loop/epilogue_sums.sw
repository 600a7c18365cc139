stepwell 1
# PASS: fuse-epilogue-sums

# Each tile of 128 rows leaves one row of sums, and the second nest adds those up.
host.program @f (%a: bf16[262144, 256]{256, 1}, %b: bf16[128, 256]{256, 1}, %y: bf16[262144, 128]{128, 1}, %sums: f32[128]{1}) {
  loop.nest {
    %product = loop.stage parallel(m < 262144, n < 128) reduce(k < 256) with add {
      %0 = loop.load %a[m, k]
      %1 = loop.load %b[n, k]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    %rounded = loop.stage parallel(m < 262144, n < 128) {
      %0 = loop.read %product
      %1 = cast %0 to bf16
      yield %1
    }
    loop.stage parallel(m < 262144, n < 128) {
      %0 = loop.read %rounded
      loop.store %y[m, n], %0
    }
  }
  loop.nest {
    %sum = loop.stage parallel(j < 128) reduce(i < 262144) with add {
      %0 = loop.load %y[i, j]
      %1 = cast %0 to f32
      yield %1
    }
    loop.stage parallel(j < 128) {
      %0 = loop.read %sum
      loop.store %sums[j], %0
    }
  }
  return
}
# CHECK: host.alloc : f32[2048, 128]
# CHECK: [m // 128, n]
# CHECK: loop.nest
# CHECK-NEXT: reduce(p < 2048) with add
