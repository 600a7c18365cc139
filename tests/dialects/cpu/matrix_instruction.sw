stepwell 1
# PASS: use-matrix-instruction

tile.kernel @f (%a: bf16[64, 100]{100, 1}, %b: bf16[100, 32]{32, 1}, %y: f32[64, 32]{32, 1}) {schedule = {target = cpu, lanes = {j: 16}, instruction = tdpbf16ps}} {
  tile.axis i < 8
  tile.axis j < 32
  %zero = const 0 : f32<i, j>
  tile.for rows < 8 {
    %sum = tile.for k < 100 from(%zero) carry(%so_far: f32<i, j>) {
      %0 = tile.load %a[100*(8*rows + i) + k] : bf16<i>
      %1 = tile.load %b[32*k + j] : bf16<j>
      %2 = tile.dot %0, %1, %so_far
      yield %2
    }
    tile.store %y[32*(8*rows + i) + j], %sum
  }
}
# CHECK: tile.for rows < 8 {
# CHECK-NEXT: tile.for k_pack < 4 {
# CHECK: if 32*k_pack + k_within < 100 else
# CHECK: tile.for k_pack1 < 64 {
# CHECK: tile.store %4[2*j + 64*k_pack1 + k_within1]
# CHECK: tile.for i_strip < 2 {
# CHECK-NEXT: tile.multiply_panels tdpbf16ps %3[1024*i_strip], %5[5120*i_strip], %4, 4
# CHECK: tile.for rows < 8 {
# CHECK-NEXT: tile.load %3[32*i + j + 256*rows]
# CHECK-NEXT: tile.store %2[
