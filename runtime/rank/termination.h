#pragma once

/// Slurm sends SIGTERM to every rank at once, and rank 0 then needs the others for its last save.
namespace tugline {

/// From now on, SIGTERM only sets a flag.
void defer_termination();
bool is_terminating();

/// Call it now and then. It lets the signal end the process once rank 0 has had time enough.
void terminate_if_overdue();

}  // namespace tugline
