"""Where a job's ranks come from, and what all handles on a job share."""
