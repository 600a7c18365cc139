stepwell 1
# PASS: unfold-images, dead-code

# The seven taps of a row become 21 channels, which are padded to whole vectors.
graph.func @stem (%x: f16[2, 3, 256, 256]{196608, 65536, 256, 1}, %w: f16[16, 3, 7, 7]{147, 49, 7, 1}) {
  %0 = graph.convolution %x, %w {stride = [2, 2], padding = [3, 3], dilation = [1, 1]} : f32[2, 16, 128, 128]
  %1 = graph.materialize %0 : f32[2, 16, 128, 128]{262144, 16384, 128, 1}
  return %1
}
# CHECK: : f16[2, 256, 128, 24]{786432, 3072, 24, 1}
# CHECK: {stride = [2, 1], padding = [3, 0], dilation = [1, 1]}

# A small image does not pay for another launch.
graph.func @small (%x: f16[1, 3, 32, 32]{3072, 1024, 32, 1}, %w: f16[16, 3, 7, 7]{147, 49, 7, 1}) {
  %0 = graph.convolution %x, %w {stride = [2, 2], padding = [3, 3], dilation = [1, 1]} : f32[1, 16, 16, 16]
  %1 = graph.materialize %0 : f32[1, 16, 16, 16]{4096, 256, 16, 1}
  return %1
}
# CHECK: @small
# CHECK-NEXT: {stride = [2, 2], padding = [3, 3], dilation = [1, 1]}
