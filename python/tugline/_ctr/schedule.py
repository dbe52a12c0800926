"""Fits the batches, the shuffle and the learning rate to the size of the data."""

from dataclasses import dataclass

_MAX_BATCH_SIZE = 512
_MIN_BATCH_SIZE = 16
# Fewer steps than these would not get far in one epoch.
_STEPS_IN_AN_EPOCH = 128
# The dense learning rate's factor from each fraction of an epoch on. Without the decay, the noise
# of the last steps would stay in the model.
_DECAY = {0.5: 0.5, 0.7: 0.25, 0.85: 0.1, 0.95: 0.03}
# A short epoch needs this many steps at the full rate to make progress.
_STEPS_AT_FULL_RATE = 32
_FROZEN_FRACTION = 0.1
_MAX_FROZEN_STEPS = 128
_FROZEN_SCALE = 0.05

# A smaller relative fall in the validation loss does not count as progress.
_PROGRESS = 1e-3
# The validation of a short epoch is noisy, and another costs little.
_STEPS_WITHOUT_PROGRESS = 1000
_EPOCHS_WITHOUT_PROGRESS = 3
MAX_EPOCHS = 100


def rows_for_full_batches(workers: int) -> int:
    return workers * _MAX_BATCH_SIZE * _STEPS_IN_AN_EPOCH


def batch_size_for(rows: int, workers: int, least: int) -> int:
    """Returns the default batch size, which is a power of two."""
    size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, least, rows // (workers * _STEPS_IN_AN_EPOCH)))
    return 1 << (size.bit_length() - 1)


@dataclass(frozen=True)
class Schedule:
    """The schedule that every epoch follows."""

    steps: int
    shuffle_window: int
    # The dense learning rate's factor from each step on.
    decay: dict[int, float]
    # From this step on the model is nearly frozen, so that its predictions can calibrate it.
    frozen_at: int | None = None

    @property
    def stops(self) -> list[int]:
        """The steps after which something changes."""
        return sorted({*self.decay, *filter(None, [self.frozen_at])})

    def rate_factor(self, step: int) -> float:
        return min((f for first, f in self.decay.items() if first <= step), default=1.0)

    def loss_scale(self, step: int) -> float:
        """A small scale nearly freezes old rows, whose optimiser remembers larger gradients."""
        return _FROZEN_SCALE if self.frozen_at and step >= self.frozen_at else 1.0


def schedule_of(
    rows: int, global_batch: int, shuffle_window: int, mixes: bool, freezes: bool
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
    frozen = min(_MAX_FROZEN_STEPS, round(_FROZEN_FRACTION * steps)) if freezes else 0
    frozen = min(frozen, max(0, steps - _STEPS_AT_FULL_RATE))
    return Schedule(
        steps, next(fair, most) * global_batch, decay, steps - frozen if frozen else None
    )


def has_converged(losses: list[float], steps_in_an_epoch: int) -> bool:
    """Decides on early stopping, from the validation loss after each epoch."""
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
