set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})

add_library(tugline_messages SHARED)
foreach(name batch cluster ctr envelope export fleet pipeline program rpc serving table task tensor)
  set(outputs ${generated_dir}/messages/${name}.pb.cc ${generated_dir}/messages/${name}.pb.h)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated_dir}
            messages/${name}.proto
    DEPENDS ${name}.proto VERBATIM)
  target_sources(tugline_messages PRIVATE ${outputs})
endforeach()
target_include_directories(tugline_messages SYSTEM PUBLIC $<BUILD_INTERFACE:${generated_dir}>)
target_link_libraries(tugline_messages PUBLIC protobuf::libprotobuf)
