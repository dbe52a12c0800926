"""Each interpreter that a test starts runs this first."""

import gc

# By default, a third of the time to import torch goes to searches for garbage that find none.
gc.set_threshold(100_000)
