"""`tugline.TaskNode`."""

from collections.abc import Iterable
from typing import Any, overload

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._graphs.program import Op, Program, Role, native_program

# The types of an edge, in the order of their numbers.
DEPEND_TYPES = ("NORMAL", "LOOP", "STOP_LOOP")


class TaskNode:
    """A task of a graph, as PaddlePaddle declares it. docs/task-graphs.md has the rules.

    `TaskNode(program, rank, max_run_times, max_slot_nums)` runs a whole program, or None. Its id
    comes from a counter, unless `task_id=` gives one.

    `TaskNode(role, ops, rank, task_id, max_run_times, max_slot_nums)` runs some of `program.ops`.
    """

    __module__ = "tugline"

    @overload
    def __init__(
        self,
        program: Program | None,
        rank: int,
        max_run_times: int,
        max_slot_nums: int = 1,
        *,
        task_id: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        role: int | str,
        ops: Iterable[Op],
        rank: int,
        task_id: int,
        max_run_times: int,
        max_slot_nums: int = 1,
    ) -> None: ...

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        has_role = "role" in keywords or (arguments and isinstance(arguments[0], int | str))
        self._core: core.TaskNode = (_of_ops if has_role else _of_program)(*arguments, **keywords)

    def task_id(self) -> int:
        return self._core.task_id()

    def role(self) -> int:
        """PaddlePaddle's number. It does not affect firing."""
        return self._core.role()

    def rank(self) -> int:
        return self._core.rank()

    def max_run_times(self) -> int:
        return self._core.max_run_times()

    def max_slot_nums(self) -> int:
        return self._core.max_slot_nums()

    def add_upstream_task(
        self, upstream: int, buffer_size: int = 2, depend_type: int | str = "NORMAL"
    ) -> bool:
        """Both ends declare an edge. A repeated id returns False and keeps the first size."""
        return self._core.add_upstream_task(*_edge(upstream, buffer_size, depend_type))

    def add_downstream_task(
        self, downstream: int, buffer_size: int = 2, depend_type: int | str = "NORMAL"
    ) -> bool:
        """`buffer_size` is the edge's credits, or -1 for no limit. `depend_type` is "NORMAL",
        "LOOP" or "STOP_LOOP", or 0, 1 or 2.
        """
        return self._core.add_downstream_task(*_edge(downstream, buffer_size, depend_type))

    def set_type(self, name: str) -> None:
        """Compute, Amplifier, Start, Cond, Source or Sink."""
        self._core.set_type(checks.text("the type", name))

    def set_program(self, program: Program) -> None:
        self._core.set_program(native_program(program))

    def init(self, use_feed_fetch_ops: bool = True) -> None:
        """Fixes the ops, as `FleetExecutor.init` otherwise does. No op is a feed or a fetch."""
        self._core.init(bool(use_feed_fetch_ops))

    def set_run_pre_steps(self, steps: int) -> None:
        """An Amplifier runs its ops on one firing in `steps`."""
        self._core.set_run_per_steps(checks.int32("run_per_steps", steps))

    set_run_per_steps = set_run_pre_steps

    def set_run_at_offset(self, offset: int) -> None:
        self._core.set_run_at_offset(checks.int32("run_at_offset", offset))

    def set_reply_up_per_steps(self, steps: int) -> None:
        """An Amplifier fires `steps` times for each token that it gets."""
        self._core.set_reply_up_per_steps(checks.int32("reply_up_per_steps", steps))

    def set_send_down_per_steps(self, steps: int) -> None:
        """An Amplifier sends one token for `steps` firings."""
        self._core.set_send_down_per_steps(checks.int32("send_down_per_steps", steps))

    def set_cond_var_name(self, name: str) -> None:
        """The bool variable that a Cond reads."""
        self._core.set_cond_var_name(checks.text("cond_var_name", name))

    def set_vars_to_dtype(self, variables: Iterable[str]) -> None:
        """Sends these variables downstream even if no task there reads them. Of a dict it takes
        the keys, since programs know their dtypes.
        """
        self._core.set_sent_variables(checks.names("vars_to_dtype", variables))

    def set_name(self, name: str) -> None:
        """For messages and traces."""
        self._core.set_name(checks.text("the name", name))

    def set_priority(self, priority: int, group_size: int = 1) -> None:
        """Of the tasks of a rank that can fire, the highest priority goes first, and then the one
        whose micro-step is in the earliest group of `group_size`.
        """
        self._core.set_priority(
            checks.int32("priority", priority), checks.int32("group_size", group_size)
        )

    def __repr__(self) -> str:
        return f"<tugline.TaskNode {self.task_id()} on rank {self.rank()}>"


def _of_program(
    program: Program | None,
    rank: int,
    max_run_times: int,
    max_slot_nums: int = 1,
    *,
    task_id: int | None = None,
) -> core.TaskNode:
    return core.TaskNode(
        None if program is None else native_program(program),
        checks.int32("rank", rank),
        checks.int32("max_run_times", max_run_times),
        checks.int32("max_slot_nums", max_slot_nums),
        None if task_id is None else checks.int64("task_id", task_id),
    )


def _of_ops(
    role: int | str,
    ops: Iterable[Op],
    rank: int,
    task_id: int,
    max_run_times: int,
    max_slot_nums: int = 1,
) -> core.TaskNode:
    if isinstance(role, str):
        role = int(Role(checks.one_of("role", role, [str(known) for known in Role])))
    listed = list(ops) if isinstance(ops, Iterable) else [ops]
    if not all(isinstance(op, Op) for op in listed):
        raise ConfigError("ops must be a list of items of program.ops")
    return core.TaskNode(
        checks.int32("role", role),
        [op._place for op in listed],
        checks.int32("rank", rank),
        checks.int64("task_id", task_id),
        checks.int32("max_run_times", max_run_times),
        checks.int32("max_slot_nums", max_slot_nums),
    )


def _edge(neighbour: int, buffer_size: int, depend_type: int | str) -> tuple[int, int, int]:
    if isinstance(depend_type, str):
        name = checks.one_of("depend_type", depend_type.upper(), DEPEND_TYPES)
        depend_type = DEPEND_TYPES.index(name)
    return (
        checks.int64("a task's id", neighbour),
        checks.int32("buffer_size", buffer_size),
        checks.whole_number("depend_type", depend_type, 0, len(DEPEND_TYPES) - 1),
    )


def native_nodes(task_nodes: object) -> list[core.TaskNode]:
    nodes = list(task_nodes) if isinstance(task_nodes, Iterable) else [None]
    if not all(isinstance(node, TaskNode) for node in nodes):
        raise ConfigError("task_nodes must be a list of tugline.TaskNode")
    return [node._core for node in nodes]  # type: ignore[union-attr]
