stepwell 1
# PASS: repack-filters, merge-short-axes, split-windows

host.program @f (%x: f16[64, 58, 58, 96]{322944, 5568, 96, 1}, %w: f16[96, 3, 3]{9, 3, 1}, %y: f16[64, 56, 56, 96]{301056, 5376, 96, 1}, %dw: f32[96, 3, 3]{9, 3, 1}) {
  loop.nest {
    %s = loop.stage parallel(n < 64, c < 96, i < 56, j < 56) reduce(u < 3, v < 3) with add {
      %0 = loop.load %x[n, i + u, j + v, c]
      %1 = loop.load %w[c, u, v]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    loop.stage parallel(n < 64, c < 96, i < 56, j < 56) {
      %0 = loop.read %s
      %1 = cast %0 to f16
      loop.store %y[n, i, j, c], %1
    }
  }
  loop.nest {
    %s = loop.stage parallel(c < 96, u < 3, v < 3) reduce(i < 56, j < 56, n < 64) with add {
      %0 = loop.load %x[n, i + u, j + v, c]
      %1 = loop.load %y[n, i, j, c]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    loop.stage parallel(c < 96, u < 3, v < 3) {
      %0 = loop.read %s
      loop.store %dw[c, u, v], %0
    }
  }
  return
}
# The filter and the partial sums have their channels innermost, and the positions keep their two axes.
# CHECK: host.alloc : f16[96, 3, 3]{1, 288, 96}
# CHECK: parallel(n < 64, c < 96, i < 56, j < 56) reduce(u < 3, v < 3)
# CHECK: host.alloc : f32[28, 64, 96, 3, 3]{55296, 864, 1, 288, 96}
# CHECK: reduce(p1 < 2, j < 56)
# CHECK: parallel(c < 96, u < 3, v < 3) reduce(p2 < 28, p3 < 64)
