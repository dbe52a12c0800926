"""`Pipeline.plan`: how a step is laid out, and why."""

from dataclasses import dataclass

from tugline._capture.blocks import Message
from tugline._train.options import SCHEDULES

_BYTES_IN_A_MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class Plan:
    stages: int
    replicas: int
    tensor_parallel: int
    micro_batches: int
    # This is each rank's predicted peak, above an idle rank's.
    memory_mb: list[float]
    schedule: str
    reasons: list[str]

    @classmethod
    def of(cls, estimate: Message, micro_batches: int, reasons: list[str]) -> "Plan":
        sizes = [rank["peak_bytes"] for rank in estimate["ranks"]]
        memory = [size / _BYTES_IN_A_MEBIBYTE for size in sizes] * estimate["replicas"]
        names = {value: name for name, value in SCHEDULES.items()}
        schedule = names.get(estimate["schedule"], "as the graph has it")
        return cls(len(sizes), estimate["replicas"], 1, micro_batches, memory, schedule, reasons)

    def __str__(self) -> str:
        lines = [
            f"stages: {self.stages}, replicas: {self.replicas}, schedule: {self.schedule}",
            f"micro-batches: {self.micro_batches}",
            f"memory by rank, in MiB: {', '.join(f'{size:,.1f}' for size in self.memory_mb)}",
        ]
        return "\n".join(lines + self.reasons)
