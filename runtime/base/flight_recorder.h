#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/base/file_descriptor.h"

/// Records this process's current step, its task and its latest log lines, whatever the log level.
/// The record is added to the error when the process is lost. Any thread may use it.
namespace tugline::flight_recorder {

/// Creates a file for a child's flight recorder. The parent can read it however the child ends.
FileDescriptor make_file();
/// Moves the recorder into that file. The child calls this before it starts other threads.
void attach_file(const FileDescriptor& file);

/// Appends log text, which need not be whole lines.
void add(std::string_view text);

/// These three only store a few words, so they are cheap enough for the hot path.
void begin_step(uint64_t step);
void begin_task(std::string_view name, int micro_batch);
void end_task();

/// Formats the record for the error about a lost process. Empty if nothing was recorded.
std::string dump();
std::string dump_file(const FileDescriptor& file);

}  // namespace tugline::flight_recorder
