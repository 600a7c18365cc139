stepwell 1
# PASS: prefetch-epilogue

tile.kernel @f (%a: f32[8, 4]{4, 1}, %b: f32[4, 32]{32, 1}, %y: f32[8, 32]{32, 1}) {schedule = {target = cpu, lanes = {j: 16}}} {
  tile.axis i < 2
  tile.axis j < 32
  %zero = const 0 : f32<i, j>
  tile.for rows < 4 {
    %sum = tile.for k < 4 from(%zero) carry(%so_far: f32<i, j>) : f32<i, j> {
      %0 = tile.load %a[8*rows + 4*i + k] : f32<i>
      %1 = tile.load %b[32*k + j] : f32<j>
      %2 = tile.dot %0, %1, %so_far
      yield %2
    }
    tile.store %y[64*rows + 32*i + j], %sum
  }
}
# Each of the tile's two rows has two lines.
# CHECK: tile.for rows < 4 {
# CHECK-NEXT: tile.prefetch %2[64*rows]
# CHECK-NEXT: tile.prefetch %2[64*rows + 16]
# CHECK-NEXT: tile.prefetch %2[64*rows + 32]
# CHECK-NEXT: tile.prefetch %2[64*rows + 48]
# CHECK-NEXT: tile.for k < 4
