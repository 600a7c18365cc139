stepwell 1
# PASS: assign-layouts, vectorise, load-before-reducing, prefetch-steps, allocate-shared

# Both rows are under way before the sum, and the next step's are asked for.
tile.kernel @f (%x: f32[6, 256]{256, 1}, %r: f32[6, 256]{256, 1}, %y: f32[6, 256]{256, 1}) {schedule = {target = sm_90, warps = 2, prefetch = 1}} {
  tile.axis k < 256
  tile.for row < 6 {
    %0 = tile.load %x[256*row + k] : f32<k>
    %1 = tile.reduce add %0 over k
    %2 = tile.load %r[256*row + k] : f32<k>
    %3 = add %1, %2
    tile.store %y[256*row + k], %3
  }
}
# CHECK: tile.prefetch %0[k + 256*row + 256] if row + 1 < 6
# CHECK: tile.load %0[
# CHECK-NEXT: tile.load %1[
# CHECK-NEXT: tile.reduce
