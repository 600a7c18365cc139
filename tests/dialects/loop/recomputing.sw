stepwell 1
# PASS: recompute

# The reader loads %x anyway, so it can mask %g itself.
host.program @masked (%x: f32[4194304]{1}, %g: f32[4194304]{1}, %y: f32[4194304]{1}) {
  %kept = host.alloc : f32[4194304]{1}
  loop.nest {
    %s = loop.stage parallel(i < 4194304) {
      %0 = loop.load %x[i]
      %1 = loop.load %g[i]
      %2 = min %0, %1
      yield %2
    }
    loop.stage parallel(i < 4194304) {
      %0 = loop.read %s
      loop.store %kept[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(j < 4194304) {
      %0 = loop.load %kept[j]
      %1 = loop.load %x[j]
      %2 = mul %0, %1
      loop.store %y[j], %2
    }
  }
  return
}
# CHECK: @masked
# CHECK-NOT: host.alloc
# CHECK: min
# CHECK-NOT: loop.nest
# CHECK: mul

# Here %g has changed by then.
host.program @overwritten (%x: f32[4194304]{1}, %g: f32[4194304]{1}, %y: f32[4194304]{1}) {
  %kept = host.alloc : f32[4194304]{1}
  loop.nest {
    %s = loop.stage parallel(i < 4194304) {
      %0 = loop.load %x[i]
      %1 = loop.load %g[i]
      %2 = min %0, %1
      yield %2
    }
    loop.stage parallel(i < 4194304) {
      %0 = loop.read %s
      loop.store %kept[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(i < 4194304) {
      %0 = const 0.0 : f32
      loop.store %g[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(j < 4194304) {
      %0 = loop.load %kept[j]
      %1 = loop.load %x[j]
      %2 = mul %0, %1
      loop.store %y[j], %2
    }
  }
  return
}
# CHECK: @overwritten
# CHECK-NEXT: host.alloc
