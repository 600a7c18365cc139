stepwell 1
# PASS: alternate-directions

loop.kernel @first (%x: f32[16777216]{1}) {
  loop.stage parallel(i < 16777216) {
    %0 = const 0.0 : f32
    loop.store %x[i], %0
  }
}

loop.kernel @small (%x: f32[64]{1}) {
  loop.stage parallel(i < 64) {
    %0 = const 1.0 : f32
    loop.store %x[i], %0
  }
}

loop.kernel @second (%x: f32[16777216]{1}, %y: f32[16777216]{1}) {
  loop.stage parallel(i < 16777216) {
    %0 = loop.load %x[i]
    loop.store %y[i], %0
  }
}

# The small kernel leaves the cache as it is, so the second starts where the first ended.
host.program @f (%x: f32[16777216]{1}, %y: f32[16777216]{1}, %z: f32[64]{1}) {
  host.launch @first (%x)
  host.launch @small (%z)
  host.launch @second (%x, %y)
  return
}
# CHECK: @first (%0: f32[16777216]{1}) {backwards = true}
# CHECK-NOT: backwards
