stepwell 1
# PASS: round-sums-once

tile.kernel @f (%a: f32[8, 4]{4, 1}, %b: f64[8]{1}, %y: f32[4]{1}, %z: f64[1]{1}, %w: f32[8]{1}) {schedule = {target = cpu, lanes = {k: 8}}} {
  tile.axis i < 4
  tile.axis k < 8
  %single = tile.load %a[4*k + i] : f32<i, k>
  %across_lanes = tile.reduce add %single over k
  tile.store %y[i], %across_lanes
  %double = tile.load %b[k] : f64<k>
  %in_parts = tile.reduce add %double over k
  tile.store %z[0], %in_parts
  %within_lanes = tile.reduce add %single over i
  tile.store %w[k], %within_lanes
}
# CHECK: cast
# CHECK-NEXT: tile.reduce add
# CHECK-NEXT: cast
# CHECK-NEXT: tile.store
# CHECK: tile.reduce max
# CHECK: select
# CHECK: tile.reduce add
# CHECK-NEXT: tile.reduce add
# CHECK-NEXT: add
# CHECK-NEXT: tile.store
# A sum that stays within each lane is left alone.
# CHECK-NEXT: tile.reduce add
# CHECK-NEXT: tile.store
