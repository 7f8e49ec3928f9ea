add_subdirectory(Bundle)
