!rows = tensor<?x1x32xf32>
func.func @mapped(%rows: !rows {kvq.name = "rows"},
                  %gains: tensor<1x32xf32> {kvq.name = "key_scale", kvq.weight}) -> !rows {
  %result = kvq.map_rows %rows captures(%gains) fused : (!rows, tensor<1x32xf32>) -> !rows {
  ^bb0(%x: f32, %token: i32, %head: i32, %channel: i32, %by_channel: tensor<1x32xf32>):
    %sum = kvq.row_sum %x
    %gain = kvq.lookup %by_channel[%head, %channel] : tensor<1x32xf32>
    %y = math.fma %x, %gain, %sum : f32
    kvq.yield %y
  }
  return %result : !rows
}
