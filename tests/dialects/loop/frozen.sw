stepwell 1
# PASS: hoist-frozen

# The copy of the weight moves ahead of the work on the input.
host.program @f (%x: f32[8]{1}, %w: f32[8]{1}, %y: f32[8]{1}) {frozen = [1]} {
  loop.nest {
    loop.stage parallel(i < 8) {
      %0 = loop.load %y[i]
      loop.store %x[i], %0
    }
  }
  %copy = host.alloc : f32[8]{1}
  loop.nest {
    loop.stage parallel(i < 8) {
      %0 = loop.load %w[7 - i]
      loop.store %copy[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(i < 8) {
      %0 = loop.load %copy[i]
      loop.store %y[i], %0
    }
  }
  return
}
# CHECK: loop.load %1[-i + 7]
# CHECK: host.keep (%3) from(%1)
# CHECK: loop.load %2[i]
# CHECK: loop.load %3[i]
