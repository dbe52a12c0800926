"""Each interpreter that a test starts runs this first."""

import gc

# Importing torch makes so many objects that the default threshold starts many useless collections.
gc.set_threshold(100_000)
