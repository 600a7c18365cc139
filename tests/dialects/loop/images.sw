stepwell 1
# PASS: order-images, merge-short-axes

# Rows of 14 pixels fill no tile, so the 32 images run fastest, and a tile takes a few pixels of all of them.
host.program @f (%x: f16[32, 21, 16, 64]{21504, 1024, 64, 1}, %w: f16[64, 3, 64]{192, 64, 1}, %y: f32[32, 20, 14, 64]{17920, 896, 64, 1}) {
  loop.nest {
    %s = loop.stage parallel(n < 32, row < 20, column < 14, f < 64) reduce(tap < 3, c < 64) with add {
      %0 = loop.load %x[n, row, column + tap, c]
      %1 = loop.load %w[f, tap, c]
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }
    loop.stage parallel(n < 32, row < 20, column < 14, f < 64) {
      %0 = loop.read %s
      loop.store %y[n, row, column, f], %0
    }
  }
  return
}
# CHECK: parallel(row < 20, m1 < 448, f < 64)
# CHECK: [m1 % 32, row,
