stepwell 1
# PASS: simplify-tiles, hoist-invariants, assign-lanes, split-spread-dots, clamp-edges, pack-operands

# The vectors of %b serve every tile of rows, so they are packed first. Rows past the end repeat the last.
tile.kernel @f sizes(m) (%a: f32[m, 100]{100, 1}, %b: f16[16, 100]{100, 1}, %y: f32[m, 16]{16, 1}) {schedule = {target = cpu, lanes = {j: 8}}} {
  tile.axis i < 6
  tile.axis j < 16
  tile.axis unused < 4
  tile.for rows < (m + 5) // 6 {
    %zero = const 0 : f32<i, j>
    %sum = tile.for k < 100 from(%zero) carry(%partial: f32<i, j>) {
      %0 = tile.load %a[100*(6*rows + i) + k] within 6*rows + i < m : f32<i>
      %1 = tile.load %b[100*j + k] : f16<j>
      %2 = tile.dot %0, %1, %partial
      yield %2
    }
    tile.store %y[16*(6*rows + i) + j], %sum if 6*rows + i < m
  }
}
# CHECK: tile.scratch : f32[1600]{1}
# CHECK: tile.axis j < 16 {layout = [(register, 2, 1), (lane, 8, 1)]}
# CHECK-NEXT: const 0.0
# CHECK-NEXT: tile.for k_pack < 13
# CHECK: tile.store %3[j + 128*k_pack + 16*k_within]
# CHECK: tile.for rows
# CHECK: 100*min(i, m - 6*rows - 1) + 600*rows] : f32<i>
# CHECK-NEXT: tile.load %3[j + 16*k] : f32<j>
