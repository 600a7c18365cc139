stepwell 1
# PASS: assign-lanes, split-spread-dots, roll-tiles

# The maximum needs all of a row, so the scores wait for it in scratch. So does the sum that the loop carries.
tile.kernel @f (%s: f32[64, 8]{8, 1}, %v: f32[64, 12]{12, 1}, %y: f32[12, 8]{8, 1}) {schedule = {target = cpu, lanes = {i: 8}, rolled = {j: 4, k: 4}}} {
  tile.axis i < 8
  tile.axis j < 12
  tile.axis k < 32
  %zero = const 0 : f32<i, j>
  %sum = tile.for keys < 2 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %s[8*(32*keys + k) + i] : f32<i, k>
    %1 = mul %0, %0
    %2 = tile.reduce max %1 over k
    %3 = sub %1, %2
    %4 = tile.load %v[12*(32*keys + k) + j] : f32<j, k>
    %5 = tile.dot %3, %4, %partial
    yield %5
  }
  tile.store %y[8*j + i], %sum
}
# CHECK: tile.for keys < 2 {
# CHECK-NEXT: const -inf : f32<i>
# CHECK-NEXT: tile.for k_strip2 < 8 from(%7)
# CHECK: tile.store %3[i + 8*k2 + 32*k_strip2]
# CHECK: tile.for k_strip3 < 8 {
# CHECK-NEXT: tile.load %3[i + 8*k3 + 32*k_strip3] : f32<i, k3>
# CHECK: tile.for j_strip < 3 {
# CHECK-NEXT: tile.load %5[i + 8*j1 + 32*j_strip] : f32<i, j1>
# CHECK-NEXT: tile.for k_strip1 < 32 from(%16)
# CHECK: tile.store %5[i + 8*j1 + 32*j_strip], %17
