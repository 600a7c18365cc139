stepwell 1
# PASS: fuse-crossed-chains

# The first nest sums s along its rows. The second computes s too, and sums it down its columns.
host.program @f (%q: f16[2048, 128]{128, 1}, %k: f16[2048, 128]{128, 1}) {
  %dq = host.alloc : f32[2048, 128]{128, 1}
  %dk = host.alloc : f32[2048, 128]{128, 1}
  %dv = host.alloc : f32[2048, 128]{128, 1}
  loop.nest {
    %s0 = loop.stage parallel(i < 2048, j < 2048) reduce(d < 128) with add {
      %a0 = loop.load %q[i, d]
      %b0 = loop.load %k[j, d]
      %c0 = cast %a0 to f32
      %d0 = cast %b0 to f32
      %e0 = mul %c0, %d0
      yield %e0
    }
    %dq_sum = loop.stage parallel(i < 2048, c < 128) reduce(j < 2048) with add {unordered = true} {
      %dq0 = loop.read %s0
      %dq1 = cast %dq0 to f16
      %dq2 = loop.load %k[j, c]
      %dq3 = cast %dq1 to f32
      %dq4 = cast %dq2 to f32
      %dq5 = mul %dq3, %dq4
      yield %dq5
    }
    loop.stage parallel(i < 2048, c < 128) {
      %dq6 = loop.read %dq_sum
      loop.store %dq[i, c], %dq6
    }
  }
  loop.nest {
    %s1 = loop.stage parallel(i < 2048, j < 2048) reduce(d < 128) with add {
      %a1 = loop.load %q[i, d]
      %b1 = loop.load %k[j, d]
      %c1 = cast %a1 to f32
      %d1 = cast %b1 to f32
      %e1 = mul %c1, %d1
      yield %e1
    }
    %dk_sum = loop.stage parallel(j < 2048, c < 128) reduce(i < 2048) with add {
      %dk0 = loop.read %s1
      %dk1 = cast %dk0 to f16
      %dk2 = loop.load %q[i, c]
      %dk3 = cast %dk1 to f32
      %dk4 = cast %dk2 to f32
      %dk5 = mul %dk3, %dk4
      yield %dk5
    }
    loop.stage parallel(j < 2048, c < 128) {
      %dk6 = loop.read %dk_sum
      loop.store %dk[j, c], %dk6
    }
    %dv_sum = loop.stage parallel(j < 2048, c < 128) reduce(i < 2048) with add {
      %dv0 = loop.read %s1
      %dv1 = cast %dv0 to f16
      %dv2 = loop.load %k[i, c]
      %dv3 = cast %dv1 to f32
      %dv4 = cast %dv2 to f32
      %dv5 = mul %dv3, %dv4
      yield %dv5
    }
    loop.stage parallel(j < 2048, c < 128) {
      %dv6 = loop.read %dv_sum
      loop.store %dv[j, c], %dv6
    }
  }
  return %dq, %dk, %dv
}
# CHECK: const 0.0
# CHECK: reduce(d < 128)
# CHECK: [c, i], %
# CHECK-NOT: reduce(
# CHECK: return
