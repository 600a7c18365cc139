stepwell 1
# PASS: stagger-rows

host.program @f (%x: f32[12, 1024]{1024, 1}, %w: f32[1024, 32]{32, 1}, %y: f32[12, 32]{32, 1}) {
  %hidden = host.alloc : f32[12, 1024]{1024, 1}
  loop.nest {
    loop.stage parallel(i < 12, k < 1024) {
      %0 = loop.load %x[i, k]
      loop.store %hidden[i, k], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(i < 12, j < 32) reduce(k < 1024) with add {
      %0 = loop.load %hidden[i, k]
      %1 = loop.load %w[k, j]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < 12, j < 32) {
      %0 = loop.read %s
      loop.store %y[i, j], %0
    }
  }
  return
}
# CHECK: host.alloc : f32[12, 1024]{1040, 1}
