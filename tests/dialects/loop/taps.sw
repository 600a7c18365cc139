stepwell 1
# PASS: order-taps, merge-axes, merge-short-axes

# The gradient of a filter, over an image that is channels last. Taps and channels merge with the channels
# innermost, and so do the positions, whose rows of 12 would leave most of a step along K empty.
host.program @f (%x: f16[8, 32, 14]{448, 1, 32}, %grad: f16[8, 64, 12]{768, 1, 64}, %w: f32[64, 32, 3]{96, 3, 1}) {
  loop.nest {
    %s = loop.stage parallel(f < 64, c < 32, t < 3) reduce(p < 12, n < 8) with add {
      %0 = loop.load %x[n, c, p + t]
      %1 = loop.load %grad[n, f, p]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    loop.stage parallel(f < 64, c < 32, t < 3) {
      %0 = loop.read %s
      loop.store %w[f, c, t], %0
    }
  }
  return
}
# CHECK: parallel(f < 64, m1 < 96) reduce(m < 96)
# CHECK: loop.load %0[m // 12, m1 % 32, m % 12 + m1 // 32]
