"""Operations on one buffer run in the order received. Those that only read it may run together."""

import asyncio
from collections.abc import Set
from dataclasses import dataclass
from time import perf_counter

from hipserve.worker.connection import timed_out


@dataclass(slots=True, eq=False)
class Claim:
    """A place in the order, taken as a request arrives."""

    order: "Order"
    touches: Set[object]  # what it reads or writes
    writes: Set[object]
    released: asyncio.Event | None = None  # made by the first that waits for it

    async def wait(self, deadline: float | None = None) -> None:
        while earlier := self.obstacle():
            earlier.released = earlier.released or asyncio.Event()
            try:
                async with asyncio.timeout(deadline and deadline - perf_counter()):
                    await earlier.released.wait()
            except TimeoutError:
                raise timed_out() from None

    def release(self) -> None:
        if self in self.order.claims:
            self.order.claims.remove(self)
            if self.released:
                self.released.set()

    def obstacle(self) -> "Claim | None":
        """The latest one: where many wait for one buffer, each is woken once."""
        claims = self.order.claims
        for position in range(claims.index(self) - 1, -1, -1):
            other = claims[position]
            if not (self.writes.isdisjoint(other.touches) and other.writes.isdisjoint(self.touches)):
                return other
        return None


class Order:
    def __init__(self) -> None:
        self.claims: list[Claim] = []

    def claim(self, touches: Set[object], writes: Set[object], instead_of: Claim | None = None) -> Claim:
        """The last place, or that of a wider claim, which ends."""
        claim = Claim(self, touches, writes)
        if instead_of:
            self.claims.insert(self.claims.index(instead_of), claim)
            instead_of.release()
        else:
            self.claims.append(claim)
        return claim
