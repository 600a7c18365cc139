stepwell 1
# PASS: multiply-in-pieces

host.program @f (%a: f32[512, 1024]{1024, 1}, %b: f32[1024, 512]{512, 1}, %c: f32[512, 512]{512, 1}) {
  loop.nest {
    %s = loop.stage parallel(i < 512, j < 512) reduce(k < 1024) with add {
      %0 = loop.load %a[i, k]
      %1 = loop.load %b[k, j]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < 512, j < 512) {
      %0 = loop.read %s
      loop.store %c[i, j], %0
    }
  }
  return
}
# CHECK: host.alloc : bf16[4, 512, 1024]
# CHECK: host.alloc : bf16[4, 1024, 512]
# CHECK: reduce(term < 6, k < 1024) with add {precise = true}
# CHECK-NEXT: [(term + 1) // 2, i, k]
# CHECK: [term // 2 + term // 5, k, j]
