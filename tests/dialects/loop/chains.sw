stepwell 1
# PASS: fuse-chains

# Both chains start with the same product, which the joined nest computes once.
host.program @f (%q: f16[128, 32]{32, 1}, %k: f16[96, 32]{32, 1}, %a: f32[128, 32]{32, 1}, %b: f32[128, 32]{32, 1}) {
  loop.nest {
    %s = loop.stage parallel(i < 128, j < 96) reduce(d < 32) with add {
      %0 = loop.load %q[i, d]
      %1 = loop.load %k[j, d]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    %t = loop.stage parallel(i < 128, c < 32) reduce(j < 96) with add {
      %0 = loop.read %s
      %1 = sin %0
      %2 = cast %1 to f16
      %3 = loop.load %k[j, c]
      %4 = cast %2 to f32
      %5 = cast %3 to f32
      %6 = mul %4, %5
      yield %6
    }
    loop.stage parallel(i < 128, c < 32) {
      %0 = loop.read %t
      loop.store %a[i, c], %0
    }
  }
  loop.nest {
    %s = loop.stage parallel(i < 128, j < 96) reduce(d < 32) with add {
      %0 = loop.load %q[i, d]
      %1 = loop.load %k[j, d]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    %t = loop.stage parallel(i < 128, c < 32) reduce(j < 96) with add {
      %0 = loop.read %s
      %1 = cos %0
      %2 = cast %1 to f16
      %3 = loop.load %k[j, c]
      %4 = cast %2 to f32
      %5 = cast %3 to f32
      %6 = mul %4, %5
      yield %6
    }
    loop.stage parallel(i < 128, c < 32) {
      %0 = loop.read %t
      loop.store %b[i, c], %0
    }
  }
  return
}
# CHECK: reduce(d < 32)
# CHECK: sin
# CHECK-NOT: loop.nest
# CHECK-NOT: reduce(d
# CHECK: cos
