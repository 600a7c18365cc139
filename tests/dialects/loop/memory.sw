stepwell 1
# PASS: outline-kernels, release-early, plan-memory

# Each buffer has 128 MB. The first step frees an argument, whose room the second result then takes.
host.program @frees (%x: f32[33554432]{1}, %y: f32[33554432]{1}) {donated = [0, 1]} {
  %a = host.alloc : f32[33554432]{1}
  %b = host.alloc : f32[33554432]{1}
  loop.nest {
    loop.stage parallel(i < 33554432) {
      %0 = loop.load %x[i]
      loop.store %a[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(i < 33554432) {
      %0 = loop.load %y[i]
      loop.store %b[i], %0
    }
  }
  return %a, %b
}
# CHECK: host.program @frees
# CHECK: host.launch
# CHECK-NEXT: host.release
# CHECK-NEXT: host.launch

# The two small buffers share the room that the large one leaves.
host.program @packs (%x: f32[128]{1}, %y: f32[64]{1}) {
  %large = host.alloc : f32[128]{1}
  %a = host.alloc : f32[64]{1}
  %b = host.alloc : f32[64]{1}
  loop.nest {
    loop.stage parallel(i < 128) {
      %0 = loop.load %x[i]
      loop.store %large[i], %0
    }
  }
  loop.nest {
    loop.stage parallel(i < 64) {
      %0 = loop.load %x[i]
      loop.store %a[i], %0
      loop.store %b[i], %0
    }
  }
  return
}
# CHECK: host.program @packs
# CHECK-NOT: host.release
# CHECK: host.arena : u8[512]
