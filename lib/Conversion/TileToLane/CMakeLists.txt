kvq_add_mlir_library(KVQTileToLane
  AllocateLds.cpp
  ConvertLayout.cpp
  Decode.cpp
  Elementwise.cpp
  Encode.cpp
  FloatCodes.cpp
  Globals.cpp
  LaneBuilder.cpp
  Lds.cpp
  Memory.cpp
  Products.cpp
  Rings.cpp
  Shapes.cpp
  Support.cpp
  TileToLane.cpp
  Transform.cpp
  LINK KVQLaneDialect KVQTileDialect)
