stepwell 1
# PASS: block-depth

tile.kernel @f (%a: f32[60, 1024]{1024, 1}, %b: f32[1024, 16]{16, 1}, %y: f32[60, 16]{16, 1}) {schedule = {target = cpu}} {
  tile.axis i < 6
  tile.axis j < 16
  %zero = const 0 : f32<i, j>
  tile.for rows < 10 {
    %sum = tile.for part < 4 from(%zero) carry(%total: f32<i, j>) {
      %partial = tile.for k < 256 from(%zero) carry(%so_far: f32<i, j>) {
        %0 = tile.load %a[1024*(6*rows + i) + 256*part + k] : f32<i>
        %1 = tile.load %b[16*(256*part + k) + j] : f32<j>
        %2 = tile.dot %0, %1, %so_far
        yield %2
      }
      %3 = add %total, %partial
      yield %3
    }
    tile.store %y[16*(6*rows + i) + j], %sum
  }
}
# CHECK: tile.scratch : f32[960]{1}
# CHECK: tile.for part < 4 {
# CHECK-NEXT: tile.for rows < 10 {
# CHECK-NEXT: tile.for k < 256
# CHECK: if 0 <= part - 1 < 4
# CHECK-NEXT: add
# CHECK-NEXT: tile.store %3[
# CHECK: tile.for rows < 10 {
# CHECK-NEXT: tile.load %3[
# CHECK-NEXT: tile.store %2[
