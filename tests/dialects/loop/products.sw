stepwell 1
# PASS: fuse-products, repack-factors, choose-strides, split-products, outline-kernels, plan-memory

# Two products of one input share a loop. That input has rows of 2,052 bytes, so it gets an aligned copy.
host.program @f (%x: f32[256, 513]{513, 1}, %v: f32[513, 1024]{1024, 1}, %w: f32[513, 1024]{1024, 1}, %y: f32[256, 1024]{1024, 1}, %z: f32[256, 1024]{1024, 1}) {
  loop.nest {
    %s = loop.stage parallel(i < 256, j < 1024) reduce(k < 513) with add {
      %0 = loop.load %x[i, k]
      %1 = loop.load %v[k, j]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < 256, j < 1024) {
      %0 = loop.read %s
      loop.store %y[i, j], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(a < 256, b < 1024) reduce(c < 513) with add {
      %0 = loop.load %x[a, c]
      %1 = loop.load %w[c, b]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(a < 256, b < 1024) {
      %0 = loop.read %s
      loop.store %z[a, b], %0
    }
  }
  return
}
# CHECK: host.arena
# CHECK-NEXT: f32[256, 513]{516, 1}
# CHECK-NEXT: f32[3, 256, 1024]
# CHECK-NEXT: f32[3, 256, 1024]
# CHECK-NEXT: host.launch @map_
# CHECK-NEXT: host.launch @contract_contract_
# CHECK-NEXT: host.launch @map_add_
# CHECK-NEXT: return
