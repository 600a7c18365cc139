stepwell 1
# PASS: share-windows, assign-layouts

tile.kernel @f (%x: f32[106, 32]{32, 1}, %y: f32[100, 32]{32, 1}) grid(n < 7) {schedule = {target = sm_90, lanes = {c: 32}}} {
  tile.axis c < 32
  tile.axis i < 16
  tile.axis k < 7
  %0 = tile.load %x[c + 32*i + 32*k + 512*n] within i + 16*n < 100 : f32<c, i, k>
  %1 = tile.reduce add %0 over k
  tile.store %y[c + 32*i + 512*n], %1 if i + 16*n < 100
}
# CHECK: c < 32 {layout = [(thread, 32, 1)]}
# CHECK-NEXT: i < 16 {layout = [(register, 16, 1)]}
# CHECK: within c + 32*i + 32*k + 512*n < 3392
