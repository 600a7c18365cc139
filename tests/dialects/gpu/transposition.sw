stepwell 1
# PASS: transpose-in-shared, assign-layouts, vectorise, place-barriers, allocate-shared

# The load gets axes of its own, so that both it and the store move whole vectors.
tile.kernel @f (%x: f32[32, 32]{32, 1}, %y: f32[32, 32]{32, 1}) {schedule = {target = sm_90, warps = 4}} {
  tile.axis i < 32
  tile.axis j < 32
  %0 = tile.load %x[32*j + i] : f32<i, j>
  tile.store %y[32*i + j], %0
}
# CHECK: {along = i_turned, run = 4}
# CHECK-NEXT: gpu.write
# CHECK-NEXT: gpu.barrier
# CHECK-NEXT: gpu.read
# CHECK-NEXT: {along = j, run = 4}
