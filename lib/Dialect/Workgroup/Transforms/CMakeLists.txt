kvq_add_mlir_library(KVQWorkgroupTransforms
  AssignLayouts.cpp
  BitPlanes.cpp
  CombineWaves.cpp
  ExpandCodes.cpp
  ExpandSoftmax.cpp
  ExpandVariants.cpp
  LayoutRules.cpp
  Layouts.cpp
  Logits.cpp
  OpChecks.cpp
  Scores.cpp
  StageInLds.cpp
  StepReader.cpp
  StepWeights.cpp
  TileRowBuilder.cpp
  Visibility.cpp
  LINK KVQSignature KVQWorkgroupDialect)
