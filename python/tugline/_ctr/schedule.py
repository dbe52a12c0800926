"""Fits the batches, the shuffle and the learning rate to the size of the data."""

from dataclasses import dataclass

_MAX_BATCH_SIZE = 512
_MIN_BATCH_SIZE = 16
# Fewer steps than these would not get far in one epoch.
_STEPS_IN_AN_EPOCH = 128
# From each share of an epoch on, the factor of the dense weights' rate. The noise of the last
# steps would otherwise stay in the model.
_DECAY = {0.5: 0.5, 0.7: 0.25, 0.85: 0.1, 0.95: 0.03}
# A short epoch needs these to get anywhere.
_STEPS_AT_FULL_RATE = 32
_SETTLED_SHARE = 0.1
_MAX_SETTLED_STEPS = 128
_SETTLED_SCALE = 0.05

# A fall in the validation loss by a smaller share is no progress.
_PROGRESS = 1e-3
# The validation of a short epoch is noisy, and another costs little.
_STEPS_WITHOUT_PROGRESS = 1000
_EPOCHS_WITHOUT_PROGRESS = 3
MAX_EPOCHS = 100


def rows_for_full_batches(workers: int) -> int:
    return workers * _MAX_BATCH_SIZE * _STEPS_IN_AN_EPOCH


def batch_size_for(rows: int, workers: int, least: int) -> int:
    """A power of two."""
    size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, least, rows // (workers * _STEPS_IN_AN_EPOCH)))
    return 1 << (size.bit_length() - 1)


@dataclass(frozen=True)
class Schedule:
    """Of every epoch."""

    steps: int
    shuffle_window: int
    # From each step on, the factor of the dense weights' rate.
    decay: dict[int, float]
    # From this step on the model all but stands still, so that its predictions can calibrate it.
    settled_at: int | None = None

    @property
    def stops(self) -> list[int]:
        """The steps after which something changes."""
        return sorted({*self.decay, *filter(None, [self.settled_at])})

    def rate_factor(self, step: int) -> float:
        return min((f for first, f in self.decay.items() if first <= step), default=1.0)

    def loss_scale(self, step: int) -> float:
        """A row's optimiser remembers larger gradients, and so slows down. A new row's does not."""
        return _SETTLED_SCALE if self.settled_at and step >= self.settled_at else 1.0


def schedule_of(
    rows: int, global_batch: int, shuffle_window: int, mixes: bool, settles: bool
) -> Schedule:
    steps = max(1, -(-rows // global_batch))
    if not mixes:
        return Schedule(steps, shuffle_window, {})
    decay = {
        max(_STEPS_AT_FULL_RATE, round(share * steps)): factor for share, factor in _DECAY.items()
    }
    # A last window of a few pages would be no fair sample of the rows.
    most = -(-shuffle_window // global_batch)
    fair = (n for n in range(most, most // 2, -1) if steps <= n or steps % n >= n / 2)
    settled = min(_MAX_SETTLED_STEPS, round(_SETTLED_SHARE * steps)) if settles else 0
    settled = min(settled, max(0, steps - _STEPS_AT_FULL_RATE))
    return Schedule(
        steps, next(fair, most) * global_batch, decay, steps - settled if settled else None
    )


def has_converged(losses: list[float], steps_in_an_epoch: int) -> bool:
    """Given the validation loss after each epoch."""
    last_progress = 0
    for epoch, loss in enumerate(losses):
        if loss < losses[last_progress] * (1 - _PROGRESS):
            last_progress = epoch
    idle = len(losses) - 1 - last_progress
    return (
        idle >= _EPOCHS_WITHOUT_PROGRESS
        or idle * steps_in_an_epoch >= _STEPS_WITHOUT_PROGRESS
        or len(losses) >= MAX_EPOCHS
    )
