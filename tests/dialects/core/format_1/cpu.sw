stepwell 1

tile.kernel @contract_8c66f92a (%0: f32[50, 30]{30, 1}, %1: f32[30, 40]{40, 1}, %2: f32[50, 40]{40, 1}) grid(i1_block < 3) {settled = [0, 1], schedule = {target = cpu, grid = [i1, i0], tile = {i1: 16, i0: 6}, block = {i0: 54}, lanes = {i1: 8}}} {
  %3 = tile.scratch : f32[480]{1}
  tile.axis i0 < 6 {layout = [(register, 6, 1)]}
  tile.axis i1 < 16 {layout = [(register, 2, 1), (lane, 8, 1)]}
  %4 = const 0.0 : f32<i0, i1>
  tile.for k0_tile < 30 {
    %5 = tile.load %1[i1 + 16*i1_block + 40*k0_tile] within i1 + 16*i1_block < 40 : f32<i1>
    tile.store %3[i1 + 16*k0_tile], %5
  }
  tile.for i0_tile < 9 {
    %6 = tile.for k0_tile < 30 from(%4) carry(%7: f32<i0, i1>) : f32<i0, i1> {
      %8 = tile.load %0[180*i0_tile + k0_tile + 30*min(i0, -6*i0_tile + 49)] : f32<i0>
      %9 = tile.load %3[i1 + 16*k0_tile] : f32<i1>
      %10 = tile.dot %8, %9, %7 : f32<i0, i1>
      yield %10
    }
    tile.store %2[40*i0 + 240*i0_tile + i1 + 16*i1_block], %6 if i0 + 6*i0_tile < 50, i1 + 16*i1_block < 40
  }
}

tile.kernel @reduce_exp_68dfb7db (%0: f32[50, 40]{40, 1}, %1: f32[50, 40]{40, 1}) {schedule = {target = cpu, grid = [i0], tile = {i0: 64}, lanes = {i0: 8}}} {
  tile.axis i0 < 64 {layout = [(register, 8, 1), (lane, 8, 1)]}
  %2 = const -3.4028234663852886e+38 : f32<i0>
  %3 = const 0.0 : f32<i0>
  %4 = const 1.4426950216293335 : f32
  %5, %6 = tile.for k0_tile < 50 from(%2, %3) carry(%7: f32<i0>, %8: f32<i0>) : f32<i0>, f32<i0> {
    %9 = tile.load %0[i0 + 40*k0_tile] within i0 < 40 : f32<i0>
    %10 = max %7, %9 : f32<i0>
    %11 = sub %7, %10 : f32<i0>
    %12 = mul %11, %4 : f32<i0>
    %13 = exp2_flush %12 : f32<i0>
    %14 = mul %8, %13 : f32<i0>
    %15 = sub %9, %10 : f32<i0>
    %16 = exp %15 : f32<i0>
    %17 = add %14, %16 : f32<i0>
    yield %10, %17
  }
  %18 = const 1.0 : f32
  %19 = div %18, %6 : f32<i0>
  tile.for k0_tile1 < 50 {
    %20 = tile.load %0[i0 + 40*k0_tile1] within i0 < 40 : f32<i0>
    %21 = sub %20, %5 : f32<i0>
    %22 = exp %21 : f32<i0>
    %23 = mul %22, %19 : f32<i0>
    tile.store %1[i0 + 40*k0_tile1], %23 if i0 < 40
  }
}

host.program @inference (%0: f32[50, 30]{30, 1}, %1: f32[30, 40]{40, 1}) {
  %2 = host.alloc : f32[50, 40]{40, 1}
  %3 = host.arena : u8[8192]{1}
  %4 = host.alloc in %3 at 0 : f32[50, 40]{40, 1}
  host.launch @contract_8c66f92a (%0, %1, %4)
  host.launch @reduce_exp_68dfb7db (%4, %2)
  return %2
}
