# What a bundle carries beside the wheel, each at its place in the build folder. The programs find
# tugline and torch through two links in the bundle's .venv, which tests/cuda/runner/install.py makes.
get_target_property(programs gpu_programs MANUALLY_ADDED_DEPENDENCIES)
list(TRANSFORM cuda_folders PREPEND torch/ OUTPUT_VARIABLE folders)
foreach(target ${programs})
  get_target_property(built_in ${target} BINARY_DIR)
  file(RELATIVE_PATH place ${PROJECT_BINARY_DIR} ${built_in})
  file(RELATIVE_PATH links ${built_in} ${PROJECT_BINARY_DIR}/../.venv)
  set(rpath tugline torch/lib ${folders})
  list(TRANSFORM rpath PREPEND "$ORIGIN/${links}/")
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${rpath}")
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  install(TARGETS ${target} DESTINATION ${place} COMPONENT gpu_programs EXCLUDE_FROM_ALL)
endforeach()
