stepwell 1
# PASS: assign-layouts

# The operands are contiguous along different axes. The short one can use only two threads, so the long one takes the rest.
tile.kernel @f (%x: f16[8, 1024]{1024, 1}, %y: f16[1024, 96]{96, 1}, %z: f16[8, 1024]{1024, 1}) {schedule = {target = sm_90, warps = 8}} {
  tile.axis i < 8
  tile.axis k < 1024
  %0 = tile.load %x[1024*i + k] : f16<i, k>
  %1 = tile.load %y[96*k + i] : f16<i, k>
  %2 = cast %0 to f32
  %3 = cast %1 to f32
  %4 = mul %2, %3
  %5 = cast %4 to f16
  tile.store %z[1024*i + k], %5
}
# CHECK: tile.axis i < 8 {layout = [(thread, 2, 128), (register, 4, 1)]}
# CHECK: tile.axis k < 1024 {layout = [(thread, 128, 1), (register, 8, 1)]}
