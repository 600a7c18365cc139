stepwell 1

# relu(a @ b) @ c, without a buffer between the two products.
loop.kernel @chained sizes(m) (%a: f16[m, 72]{72, 1}, %b: f16[72, 200]{200, 1}, %c: f16[200, 40]{40, 1}, %y: f16[m, 40]{40, 1}) {
  %hidden = loop.stage parallel(i < m, j < 200) reduce(k < 72) with add {
    %0 = loop.load %a[i, k]
    %1 = loop.load %b[k, j]
    %2 = cast %0 to f32
    %3 = cast %1 to f32
    %4 = mul %2, %3
    yield %4
  }
  %output = loop.stage parallel(i < m, n < 40) reduce(j < 200) with add {
    %0 = loop.read %hidden
    %zero = const 0 : f32
    %1 = max %0, %zero
    %2 = cast %1 to f16
    %3 = loop.load %c[j, n]
    %4 = cast %2 to f32
    %5 = cast %3 to f32
    %6 = mul %4, %5
    yield %6
  }
  loop.stage parallel(i < m, n < 40) {
    %0 = loop.read %output
    %1 = cast %0 to f16
    loop.store %y[i, n], %1
  }
}

host.program @main sizes(m) (%a: f16[m, 72]{72, 1}, %b: f16[72, 200]{200, 1}, %c: f16[200, 40]{40, 1}) {
  %y = host.alloc : f16[m, 40]{40, 1}
  host.launch @chained sizes(m) (%a, %b, %c, %y)
  return %y
}
