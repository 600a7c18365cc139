stepwell 1
# PASS: fuse-projections, fuse-unequal-siblings, outline-kernels

# Two products of one vector share a kernel though their widths differ, and so do two small unrelated nests.
host.program @f (%x: f32[64]{1}, %v: f32[96, 64]{64, 1}, %w: f32[32, 64]{64, 1}, %p: f32[96]{1}, %q: f32[32]{1}, %a: f32[70]{1}, %b: f32[9]{1}, %c: f32[70]{1}, %d: f32[9]{1}) {
  loop.nest {
    %s = loop.stage parallel(j < 96) reduce(k < 64) with add {
      %0 = loop.load %x[k]
      %1 = loop.load %v[j, k]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(j < 96) {
      %0 = loop.read %s
      loop.store %p[j], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(j < 32) reduce(k < 64) with add {
      %0 = loop.load %x[k]
      %1 = loop.load %w[j, k]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(j < 32) {
      %0 = loop.read %s
      loop.store %q[j], %0
    }
  }
  loop.nest {
    loop.stage parallel(n < 70) {
      %0 = loop.load %a[n]
      %1 = sin %0
      loop.store %c[n], %1
    }
  }
  loop.nest {
    loop.stage parallel(n < 9) {
      %0 = loop.load %b[n]
      %1 = cos %0
      loop.store %d[n], %1
    }
  }
  return
}
# CHECK: loop.kernel
# CHECK: reduce(k0 < 64)
# CHECK: loop.kernel
# CHECK: = sin
# CHECK-NOT: loop.kernel
# CHECK: if i0 < 9
# CHECK-NOT: loop.kernel
