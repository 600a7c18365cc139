stepwell 1
# PASS: fuse-totals

# Each block finds the largest of the partial results again, and the number is never stored.
host.program @f (%parts: f32[48]{1}, %x: f32[4096]{1}, %y: f32[4096]{1}) {
  %peak = host.alloc : f32[]{}
  loop.nest {
    %s = loop.stage reduce(i < 48) with max {
      %0 = loop.load %parts[i]
      yield %0
    }
    loop.stage {
      %0 = loop.read %s
      loop.store %peak[], %0
    }
  }
  loop.nest {
    loop.stage parallel(i < 4096) {
      %0 = loop.load %x[i]
      %1 = loop.load %peak[]
      %2 = div %0, %1
      loop.store %y[i], %2
    }
  }
  return
}
# CHECK-NOT: host.alloc
# CHECK: reduce(p < 48) with max
# CHECK-NOT: loop.nest
# CHECK: parallel(i < 4096)
# CHECK: loop.read
