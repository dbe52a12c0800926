#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/base/file_descriptor.h"

/// What this process did last, whatever the log shows: its step, its task and its latest lines.
/// It is told when the process is lost. Any thread may use it.
namespace tugline::flight_recorder {

/// A file for the flight recorder of a child, which can then be read however the child ends.
FileDescriptor make_file();
/// In that child, before it has other threads.
void keep_in(const FileDescriptor& file);

/// Lines, or pieces of them.
void add(std::string_view text);

/// These only store a few words, so a step may call them.
void begin_step(uint64_t step);
void begin_task(std::string_view name, int micro_batch);
void end_task();

/// To follow the message that says how the process was lost. Empty if there is nothing to tell.
std::string account();
std::string account_in(const FileDescriptor& file);

}  // namespace tugline::flight_recorder
