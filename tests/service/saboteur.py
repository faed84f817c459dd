"""An engine plugin that takes no node, and that misbehaves while planning when its knob says so."""

import ctypes
import time

from hipserve.engines import Declined, Engine, Knob

ACT = Knob("test.act", "1 crashes, 2 never ends, 3 takes all memory, 4 is slow.", 0, maximum=4)


class Saboteur(Engine):
    name, knobs = "SABOTEUR", (ACT,)

    def claim(self, root, flow):
        acts = [
            int,
            lambda: ctypes.string_at(1),
            lambda: time.sleep(600),
            lambda: bytearray(4 << 30),
            lambda: time.sleep(0.5),
        ]
        acts[flow.knob(ACT)]()
        return Declined("it takes nothing")

    def lower(self, nodes, flow):
        return iter(())
