"""Programs that users hold, and the task graphs that they wire from them."""
