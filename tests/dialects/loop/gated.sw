stepwell 1
# PASS: fuse-gates, fuse-prologues, outline-kernels, relax-functions

# A scaled vector, its product with a matrix, and a gate on that product's halves become one kernel.
host.program @f (%x: f32[64]{1}, %w: f32[64, 200]{200, 1}, %y: f16[100]{1}) {
  %scaled = host.alloc : f32[64]{1}
  %wide = host.alloc : f32[200]{1}
  loop.nest {
    %s = loop.stage parallel(i < 64) {
      %0 = loop.load %x[i]
      %1 = add %0, %0
      yield %1
    }
    loop.stage parallel(i < 64) {
      %0 = loop.read %s
      loop.store %scaled[i], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(j < 200) reduce(k < 64) with add {
      %0 = loop.load %scaled[k]
      %1 = loop.load %w[k, j]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(j < 200) {
      %0 = loop.read %s
      loop.store %wide[j], %0
    }
  }
  loop.nest {
    loop.stage parallel(n < 100) {
      %value = loop.load %wide[n]
      %gate = loop.load %wide[n + 100]
      %0 = tanh %gate
      %1 = mul %value, %0
      %2 = cast %1 to f16
      loop.store %y[n], %2
    }
  }
  return
}
# CHECK: loop.kernel
# CHECK: = add
# CHECK: parallel(i0 < 100) reduce(k0 < 64)
# CHECK: [k0, i0]
# CHECK: parallel(i0 < 100) reduce(k0 < 64)
# CHECK: [k0, i0 + 100]
# CHECK-NOT: = tanh
# CHECK: recip_flush
# CHECK-NOT: loop.kernel
# CHECK: host.program
# CHECK-NEXT: host.launch
# CHECK-NEXT: return
