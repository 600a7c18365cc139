stepwell 1
# PASS: split-ranges

tile.kernel @f (%a: f32[64]{1}, %b: f32[35]{1}, %y: f32[99]{1}) {schedule = {target = cpu}} {
  tile.axis i < 8
  tile.for n < 13 {
    %0 = tile.load %a[8*n + i] if 8*n + i < 64 : f32<i>
    %1 = sqrt %0
    %2 = tile.load %b[8*n + i - 64] if 0 <= 8*n + i - 64 < 35 : f32<i>
    %3 = masked %1 if 8*n + i < 64 else %2 : f32<i>
    tile.store %y[8*n + i], %3 if 8*n + i < 99
  }
}
# CHECK: tile.for n1 < 8 {
# CHECK-NEXT: tile.load %0[i + 8*n1] : f32<i>
# CHECK-NEXT: sqrt
# CHECK-NEXT: tile.store
# CHECK: tile.for n2 < 4 {
# CHECK-NEXT: tile.load %1[i + 8*n2] : f32<i>
# CHECK-NEXT: tile.store
# CHECK: tile.for n3 < 1 {
# CHECK-NEXT: tile.load %1[i + 32] if i + 32 < 35

tile.kernel @g sizes(m) (%a: f32[m]{1}, %y: f32[m]{1}) {schedule = {target = cpu}} {
  tile.axis i < 8
  tile.for n < (m + 7) // 8 {
    %0 = tile.load %a[8*n + i] within 8*n + i < m : f32<i>
    tile.store %y[8*n + i], %0 if 8*n + i < m
  }
}
# CHECK: tile.for n2 <
# CHECK-NEXT: tile.load %0[i + 8*n2] : f32<i>
# CHECK: tile.for n1 <
# CHECK-NEXT: within
