stepwell 1
# PASS: fetch-with-tma, select-dots, split-k-in-clusters

# Four blocks share each output tile. Each sums two or three of the ten steps, and finishes 16 columns.
tile.kernel @f (%a: f16[256, 640]{640, 1}, %b: f16[64, 640]{640, 1}, %r: f32[64]{1}, %c: f32[256, 64]{64, 1}) grid(i_block < 4) {schedule = {target = sm_90, rows = i, warps = 4, cluster = k, cluster_size = 4}} {
  tile.axis i < 64
  tile.axis j < 64
  tile.axis k < 64
  tile.axis ai < 64
  tile.axis ak < 64
  tile.axis bj < 64
  tile.axis bk < 64
  %zero = const 0.0 : f32<i, j>
  %bias = tile.load %r[j] : f32<j>
  %sum = tile.for k_tile < 10 from(%zero) carry(%partial: f32<i, j>) {
    %0 = tile.load %a[40960*i_block + 640*ai + 64*k_tile + ak] : f16<ai, ak>
    %1 = tile.copy %0[ai, ak] : shared<f16, i, k>
    %2 = tile.load %b[640*bj + 64*k_tile + bk] : f16<bj, bk>
    %3 = tile.copy %2[bj, bk] : shared<f16, j, k>
    %4 = tile.dot %1, %3, %partial
    yield %4
  }
  %result = add %sum, %bias
  tile.store %c[4096*i_block + 64*i + j], %result
}
# CHECK: gpu.cluster rank < 4
# CHECK: tile.axis j_own < 16
# CHECK: [j_own + 16*rank] : f32<j_own>
# CHECK: tile.for k_tile_own <
# CHECK-NEXT: tile.let k_tile < 10 =
# CHECK: along j as j_own signal
# CHECK: [64*i + 4096*i_block + j_own + 16*rank]
