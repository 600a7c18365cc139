stepwell 1
# PASS: rescale-sums, split-reductions

# The sum starts before its maximum is known. One long row is then cut into parts, each with its own maximum.
host.program @f (%x: f32[65536]{1}, %y: f32[]{}) {
  loop.nest {
    %scores = loop.stage parallel(k < 65536) {
      %0 = loop.load %x[k]
      yield %0
    }
    %peak = loop.stage reduce(k < 65536) with max {initial = -3e38} {
      %0 = loop.read %scores
      yield %0
    }
    %mass = loop.stage reduce(k < 65536) with add {
      %0 = loop.read %scores
      %1 = loop.read %peak
      %2 = sub %0, %1
      %3 = exp2 %2
      yield %3
    }
    loop.stage {
      %0 = loop.read %mass
      loop.store %y[], %0
    }
  }
  return
}
# CHECK: loop.stage parallel(p < 32) reduce(p1 < 2048) with max
# CHECK: loop.stage parallel(p < 32) reduce(p1 < 2048) with add rescaled by
# CHECK: loop.nest
# CHECK: reduce(p2 < 32) with add : f32
# CHECK: exp2_flush
