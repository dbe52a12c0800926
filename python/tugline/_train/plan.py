"""`Pipeline.plan`: how a step is laid out, and why."""

from dataclasses import dataclass

from tugline._capture.blocks import Message
from tugline._train.layouts.resources import MEBIBYTE
from tugline._train.options import SCHEDULES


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
    shard_weights: bool

    @classmethod
    def of(cls, estimate: Message, micro_batches: int, reasons: list[str]) -> "Plan":
        sizes = [rank["peak_bytes"] for rank in estimate["ranks"]]
        replicas, width = estimate["replicas"], estimate["tensor_parallel"]
        memory = [size / MEBIBYTE for size in sizes for _ in range(width)] * replicas
        names = {value: name for name, value in SCHEDULES.items()}
        schedule = names.get(estimate["schedule"], "as the graph has it")
        mesh = len(sizes), replicas, width
        return cls(*mesh, micro_batches, memory, schedule, reasons, estimate["shard_weights"])

    def __str__(self) -> str:
        layout = [f"stages: {self.stages}", f"replicas: {self.replicas}"]
        if self.shard_weights:
            layout.append("shard_weights: true")
        if self.tensor_parallel > 1:
            layout.append(f"tensor_parallel: {self.tensor_parallel}")
        lines = [
            ", ".join([*layout, f"schedule: {self.schedule}"]),
            f"micro-batches: {self.micro_batches}",
            f"memory by rank, in MiB: {', '.join(f'{size:,.1f}' for size in self.memory_mb)}",
        ]
        return "\n".join(lines + self.reasons)
