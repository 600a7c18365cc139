stepwell 1
# PASS: unroll-products

tile.kernel @f (%a: f32[6, 64]{64, 1}, %b: f32[64, 16]{16, 1}, %y: f32[6, 16]{16, 1}) {schedule = {target = cpu}} {
  tile.axis i < 6
  tile.axis j < 16
  %zero = const 0 : f32<i, j>
  %sum = tile.for k < 64 from(%zero) carry(%so_far: f32<i, j>) {
    %0 = tile.load %a[64*i + k] : f32<i>
    %1 = tile.load %b[16*k + j] : f32<j>
    %2 = tile.dot %0, %1, %so_far
    yield %2
  }
  %odd = tile.for l < 63 from(%sum) carry(%rest: f32<i, j>) {
    %3 = tile.load %a[64*i + l] : f32<i>
    %4 = tile.load %b[16*l + j] : f32<j>
    %5 = tile.dot %3, %4, %rest
    yield %5
  }
  tile.store %y[16*i + j], %odd
}
# CHECK: tile.for k_turn < 16
# CHECK: tile.dot
# CHECK: tile.dot
# CHECK: tile.dot
# CHECK-NEXT: 4*k_turn + 3]
# CHECK-NEXT: 64*k_turn + 48]
# CHECK-NEXT: tile.dot
# CHECK-NEXT: yield
# A second loop takes the steps that fill no turn.
# CHECK: tile.for l_turn < 15
# CHECK: tile.for l1 < 3
