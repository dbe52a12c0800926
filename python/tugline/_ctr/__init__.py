"""Click-through jobs: their models, training, checkpoints and predictions."""
