add_library(
  tugline_runtime SHARED
  base/checksum.cpp
  base/descriptor_limit.cpp
  base/error.cpp
  base/files.cpp
  base/forks.cpp
  base/last_words.cpp
  base/log.cpp
  base/logbook.cpp
  checkpoint/snapshot.cpp
  collective/any_device.cpp
  collective/bucket.cpp
  collective/bucket_countdown.cpp
  collective/channel_group.cpp
  collective/exchange.cpp
  collective/group_ranks.cpp
  collective/job_groups.cpp
  collective/link_rendezvous.cpp
  collective/nccl.cpp
  collective/nccl_sockets.cpp
  collective/notice_board.cpp
  collective/reducer.cpp
  collective/rings.cpp
  collective/sum.cpp
  collective/thread_group.cpp
  ctr/dense_optimizer.cpp
  ctr/dense_sync.cpp
  ctr/dense_table.cpp
  ctr/device_worker.cpp
  ctr/example_stream.cpp
  ctr/gpu_cache.cpp
  ctr/gpu_room.cpp
  ctr/pass_builder.cpp
  ctr/pass_cache.cpp
  ctr/pooling.cpp
  ctr/scores.cpp
  ctr/sparse_operators.cpp
  ctr/trainer.cpp
  ctr/worker_gpu.cpp
  ctr/worker_pass.cpp
  data/arrow_columns.cpp
  data/cells.cpp
  data/dates.cpp
  data/example_cache.cpp
  data/example_sample.cpp
  data/examples.cpp
  data/keys.cpp
  data/lists.cpp
  data/numbers.cpp
  data/row_builder.cpp
  data/text_formats.cpp
  device/gpu.cpp
  device/graph_cache.cpp
  device/loader.cpp
  fast/choose_matmul.cpp
  fast/convolve_by_product.cpp
  fast/fold_transposes.cpp
  fast/formula.cpp
  fast/fuse_accumulation.cpp
  fast/fuse_cross_entropy.cpp
  fast/fuse_elementwise.cpp
  fast/fuse_rectifiers.cpp
  fast/make_fast.cpp
  fast/pad_matmuls.cpp
  fast/split_gradient_sums.cpp
  fast/substitute_kernels.cpp
  fast/writing.cpp
  fleet/caller.cpp
  fleet/declared_graph.cpp
  fleet/joined_programs.cpp
  fleet/linked_graph.cpp
  fleet/router.cpp
  fleet/task_node.cpp
  freezing/draft.cpp
  freezing/fold_batch_norm.cpp
  freezing/fold_constants.cpp
  freezing/freeze.cpp
  freezing/fuse_into_products.cpp
  freezing/merge_repeats.cpp
  freezing/pack_matrices.cpp
  freezing/packed_product.cpp
  freezing/recognise_gelu.cpp
  freezing/tiles.cpp
  kernels/attention.cpp
  kernels/batch_norm.cpp
  kernels/collectives.cpp
  kernels/elementwise.cpp
  kernels/fast_library.cpp
  kernels/guard.cpp
  kernels/library.cpp
  kernels/losses.cpp
  kernels/lstm.cpp
  kernels/matmul.cpp
  kernels/max_pool.cpp
  kernels/norms.cpp
  kernels/optimizers.cpp
  kernels/padded_matmul.cpp
  kernels/patches.cpp
  kernels/portable.cpp
  kernels/row_sums.cpp
  kernels/share_work.cpp
  kernels/shares.cpp
  kernels/short_attention.cpp
  node/child_process.cpp
  node/gpu_launcher.cpp
  node/gpu_rank.cpp
  node/gpu_tokens.cpp
  node/kernel_settings.cpp
  node/roster.cpp
  node/seating.cpp
  node/termination.cpp
  node/trace_file.cpp
  node/worker.cpp
  pipeline/choose_layout.cpp
  pipeline/placement.cpp
  pipeline/planner.cpp
  pipeline/replicas.cpp
  pipeline/step_program.cpp
  pipeline/step_result.cpp
  program/bypass_identities.cpp
  program/calls.cpp
  program/complete.cpp
  program/constants.cpp
  program/cost.cpp
  program/data_flow.cpp
  program/embedded_python.cpp
  program/executor.cpp
  program/extensions.cpp
  program/forecast.cpp
  program/frees.cpp
  program/function.cpp
  program/listing.cpp
  program/operators.cpp
  program/ops.cpp
  program/optimizer_ops.cpp
  program/partition.cpp
  program/program.cpp
  program/program_checks.cpp
  program/program_file.cpp
  program/program_writer.cpp
  program/prune.cpp
  program/recompute.cpp
  program/replay.cpp
  program/retarget.cpp
  program/scope.cpp
  program/seeded_random.cpp
  program/sources.cpp
  program/split.cpp
  program/split_backward.cpp
  schedule/cond_rule.cpp
  schedule/deadlock.cpp
  schedule/firing.cpp
  schedule/graph_edits.cpp
  schedule/launch_order.cpp
  schedule/pipeline_graph.cpp
  schedule/replica_graph.cpp
  schedule/simulation.cpp
  schedule/standing_rules.cpp
  schedule/topology.cpp
  schedule/validation.cpp
  serving/call.cpp
  serving/desk.cpp
  serving/desk_letters.cpp
  serving/export_file.cpp
  serving/export_weights.cpp
  serving/graph.cpp
  serving/model_source.cpp
  serving/plan.cpp
  serving/sampling.cpp
  serving/signature.cpp
  serving/stage.cpp
  serving/stage_group.cpp
  serving/stage_parts.cpp
  sharding/axes.cpp
  sharding/batch_axis.cpp
  sharding/batch_cut.cpp
  sharding/graph.cpp
  sharding/plan.cpp
  sharding/propagate.cpp
  sharding/rewrite.cpp
  sharding/shard.cpp
  sharding/sizes.cpp
  sharding/split.cpp
  sparse/pages.cpp
  sparse/row_store.cpp
  sparse/rows.cpp
  sparse/table_client.cpp
  sparse/table_shard.cpp
  tensor/buffer_pool.cpp
  tensor/copies.cpp
  tensor/dtype.cpp
  tensor/finite.cpp
  tensor/label.cpp
  tensor/layout.cpp
  tensor/parcel.cpp
  tensor/safetensors.cpp
  tensor/selected_rows.cpp
  tensor/stored.cpp
  transport/address.cpp
  transport/channel.cpp
  transport/connection.cpp
  transport/cpu_limits.cpp
  transport/doorbell.cpp
  transport/handshake.cpp
  transport/identity.cpp
  transport/memory_link.cpp
  transport/mesh.cpp
  transport/payload_pool.cpp
  transport/ring.cpp
  transport/secret.cpp
  transport/shared_memory.cpp
  transport/tcp_link.cpp
  transport/tls.cpp
  transport/wire.cpp
  vector/kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tugline_runtime PRIVATE vector/avx2.cpp vector/avx512.cpp)
endif()
# Each has a width of its own.
set_source_files_properties(
  vector/avx2.cpp vector/avx512.cpp vector/kernels.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-ffp-contract=fast;-Wno-psabi")
target_include_directories(tugline_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(
  tugline_runtime
  PUBLIC tugline_messages libtorch Boost::headers Threads::Threads
  PRIVATE OpenSSL::SSL spdlog::spdlog ${CMAKE_DL_LIBS})
# Python rounds each step of its arithmetic, and the optimisers must agree with it.
set_source_files_properties(kernels/optimizers.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# So that the loops over a row become vector instructions, and give the same bits on every CPU.
set_source_files_properties(
  sparse/rows.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
# So that its loops become vector instructions.
set_source_files_properties(collective/sum.cpp PROPERTIES COMPILE_OPTIONS -O3)
# So that it rounds as a GPU's kernels do.
set_source_files_properties(ctr/pooling.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# A definition on the command line would take the loader out of its unit.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/cuda_major.h
     CONTENT "#pragma once\n#define TUGLINE_CUDA_MAJOR @CUDA_MAJOR@\n")
set_source_files_properties(device/loader.cpp PROPERTIES UNITY_GROUP all_base)
target_include_directories(tugline_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(checkpoint/snapshot.cpp device/gpu.cpp device/graph_cache.cpp
                            PROPERTIES UNITY_GROUP all_node)
# spdlog's fmt must not meet torch's.
set_source_files_properties(base/last_words.cpp base/log.cpp base/logbook.cpp PROPERTIES UNITY_GROUP log)
set_source_files_properties(
  program/cost.cpp program/forecast.cpp program/partition.cpp program/prune.cpp
  program/bypass_identities.cpp program/recompute.cpp program/sources.cpp program/split_backward.cpp
  PROPERTIES UNITY_GROUP planning)
compile_together(tugline_runtime)
