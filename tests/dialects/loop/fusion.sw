stepwell 1
# PASS: fuse-producers, remove-dead-stores, merge-axes, fuse-siblings, outline-kernels, simplify-bodies, schedule

# The square never reaches memory, the sum's two axes become one, and the two counters share a launch.
host.program @f sizes(n) (%x: f32[n, 4, 8]{32, 8, 1}, %a: i64[]{}, %b: i64[]{}) {
  %squares = host.alloc : f32[n, 4, 8]{32, 8, 1}
  loop.nest {
    %s = loop.stage parallel(i < n, j < 4, k < 8) {
      %0 = loop.load %x[i, j, k]
      %1 = loop.load %x[i, j, k]
      %2 = mul %0, %1
      yield %2
    }
    loop.stage parallel(i < n, j < 4, k < 8) {
      %0 = loop.read %s
      loop.store %squares[i, j, k], %0
    }
  }
  %sums = host.alloc : f32[n]{1}
  loop.nest {
    %s = loop.stage parallel(i < n) reduce(k < 32) with add {
      %0 = loop.load %squares[i, k // 8, k % 8]
      yield %0
    }
    loop.stage parallel(i < n) {
      %0 = loop.read %s
      loop.store %sums[i], %0
    }
  }
  loop.nest {
    loop.stage {
      %0 = const 1 : i64
      loop.store %a[], %0
    }
  }
  loop.nest {
    loop.stage {
      %0 = const 2 : i64
      loop.store %b[], %0
    }
  }
  return %sums
}
# CHECK: schedule = {target = sm_90
# CHECK-NEXT: loop.stage parallel(i0 < s0, k0 < 32)
# CHECK-NEXT: loop.load
# CHECK-NEXT: mul %3, %3
# CHECK: host.program
# CHECK-NEXT: host.alloc : f32[n]{1}
# CHECK-NEXT: host.launch @reduce_
# CHECK-NEXT: (%1, %2)
# CHECK-NEXT: return
