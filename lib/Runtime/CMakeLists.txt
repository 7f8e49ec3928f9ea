add_library(kvq-runtime SHARED
  Aliasing.cpp Binding.cpp Bundle.cpp CApi.cpp Cuda.cpp Emulator.cpp EntryPlan.cpp FaultReport.cpp
  FormatId.cpp Gpu.cpp GpuModule.cpp Hip.cpp HipLibrary.cpp Host.cpp HostThreads.cpp Indices.cpp
  Labels.cpp Overlap.cpp SharedLibrary.cpp Slots.cpp)
target_link_libraries(kvq-runtime PRIVATE KVQBundle ${CMAKE_DL_LIBS})
target_link_options(kvq-runtime PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(kvq-runtime PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
kvq_export_as(kvq-runtime RuntimeCAPI)
