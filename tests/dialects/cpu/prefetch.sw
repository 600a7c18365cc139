stepwell 1
# PASS: prefetch-panels

tile.kernel @f (%b: f32[128, 256]{256, 1}, %y: f32[8, 256]{256, 1}) {schedule = {target = cpu}} {
  %panel = tile.scratch : f32[4096]{1}
  tile.axis j < 32
  tile.for columns < 8 {
    tile.for k < 128 {
      %0 = tile.load %b[256*k + 32*columns + j] : f32<j>
      tile.store %panel[32*k + j], %0
    }
    tile.for rows < 8 {
      tile.for step < 16 {
        %1 = tile.load %panel[32*(16*rows + step) + j] : f32<j>
        tile.store %y[256*rows + 32*columns + j], %1
      }
    }
  }
}
# A panel has 256 lines, so each of the 128 innermost turns asks for two.
# CHECK: tile.for rows < 8 {
# CHECK-NEXT: tile.for step < 16 {
# CHECK-NEXT: tile.for line < 2 {
# CHECK-NEXT: tile.prefetch %0[
