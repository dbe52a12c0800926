"""The bounded queue, and the threads that wait on the model for the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

from tugline._server.responses import ApiError
from tugline._server.supervisor import Call, Supervisor

Item = TypeVar("Item")


class Workers:
    """Has a slot and a thread for each call that the model takes without blocking."""

    def __init__(self, supervisor: Supervisor, max_running: int, max_queue: int) -> None:
        self.supervisor, self.max_running = supervisor, max_running
        self.capacity = max_running + max_queue
        # Only the event loop uses this.
        self.taken = 0
        self.callers = ThreadPoolExecutor(self.capacity, "caller")
        self.cancellers = ThreadPoolExecutor(self.capacity, "canceller")


class Admission(Generic[Item]):
    """One request's slots, and what its calls post. All but `post` is for the event loop.

    A request with more calls than can run at once takes only that many slots, and reuses them.
    """

    def __init__(self, workers: Workers, calls: int, *, streams: bool = False) -> None:
        slots = min(calls, workers.max_running)
        if workers.taken + slots > workers.capacity:
            message = (
                f"the queue is full: {workers.taken} of {workers.capacity} sequences are open, and "
                f"the request needs {slots} (--max-queue)"
            )
            raise ApiError(429, message, code="rate_limit_exceeded")
        workers.taken += slots
        self._workers, self._unused, self._busy = workers, slots, 0
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._waiting: deque[Call] = deque()
        self._running: set[Call] = set()
        self._items: deque[Item] = deque()
        self._error: BaseException | None = None
        self._streams, self._is_woken, self._is_closed = streams, False, False

    def start(self, calls: Sequence[Call]) -> None:
        self._waiting.extend(calls)
        self._busy, self._unused = self._unused, 0
        for _ in range(self._busy):
            work = self._loop.run_in_executor(self._workers.callers, self._work)
            work.add_done_callback(self._free_slot)

    def post(self, item: Item) -> None:
        """Wakes the event loop only for a stream, and once for all items that are ready."""
        self._items.append(item)
        if self._streams and not self._is_woken:
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._changed.set)

    async def batches(self) -> AsyncIterator[list[Item]]:
        """Yields what has been posted, until all calls have ended. Raises their first error."""
        while self._busy or self._items:
            if self._busy:
                await self._changed.wait()
            self._changed.clear()
            self._is_woken = False
            if items := [self._items.popleft() for _ in range(len(self._items))]:
                yield items
            if self._error is not None:
                break
        if self._error is not None:
            raise self._error

    async def all(self) -> list[Item]:
        return [item async for batch in self.batches() for item in batch]

    def close(self) -> None:
        """Cancels what has not ended. Each slot is free once its thread has returned."""
        self._is_closed = True
        self._workers.taken -= self._unused
        self._unused = 0
        self._waiting.clear()
        for call in self._running.copy():
            call.is_cancelled = True
            self._workers.cancellers.submit(call.interrupt)

    def _work(self) -> None:
        while (call := self._next_call()) is not None:
            self._running.add(call)
            try:
                # `close` has either seen the call, or set this before.
                if not self._is_closed:
                    self._workers.supervisor.run(call)
            finally:
                self._running.remove(call)

    def _next_call(self) -> Call | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _free_slot(self, work: "asyncio.Future[None]") -> None:
        self._workers.taken -= 1
        self._busy -= 1
        error = work.exception()
        self._error = self._error or error
        self._changed.set()
