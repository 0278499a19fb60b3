"""Network namespaces joined by slow links, with no route out. It needs root.

Not every kernel has netem, so each namespace has a TUN device, and this module's process carries the packets.
"""

import contextlib
import ctypes
import fcntl
import heapq
import json
import os
import select
import struct
import subprocess
import sys
import time

BYTES_A_SECOND, DELAY_SECONDS, MTU = 1e9 / 8, 0.001, 8896
_CLONE_NEWNET, _TUNSETIFF, _TUN_WITH_NO_HEADER = 0x40000000, 0x400454CA, 0x1001
_libc = ctypes.CDLL(None, use_errno=True)


def address(number):
    return f"10.77.0.{number + 1}"


@contextlib.contextmanager
def network(size):
    """Gives the paths of its namespaces."""
    relay = subprocess.Popen([sys.executable, __file__, str(size)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with relay:
        yield json.loads(relay.stdout.readline())


def enter(namespace):
    """For this thread, and those that it starts."""
    with open(namespace) as file:
        _check(_libc.setns(file.fileno(), _CLONE_NEWNET))


def sent_bytes():
    """From this thread's namespace."""
    with open("/proc/thread-self/net/dev") as devices:
        return next(int(line.split()[9]) for line in devices if "slow:" in line)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), "Network namespaces need root")


def _new_namespace(number):
    _check(_libc.unshare(_CLONE_NEWNET))
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"slow", _TUN_WITH_NO_HEADER))
    commands = f"address add {address(number)}/24 dev slow\nlink set slow up mtu {MTU} qlen 9999\nlink set lo up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return device, f"/proc/{os.getpid()}/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}"


def _relay(devices):
    """Each namespace sends, and receives, one packet at a time. It ends when its input is closed."""
    sending_until, receiving_until, in_flight = dict.fromkeys(devices, 0), dict.fromkeys(devices, 0), []
    while True:
        patience = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for source in select.select([0, *devices], [], [], patience)[0]:
            if source == 0:
                return
            packet = os.read(source, MTU)
            if packet[0] >> 4 == 4 and 0 < packet[19] <= len(devices):
                target, seconds = devices[packet[19] - 1], len(packet) / BYTES_A_SECOND
                sending_until[source] = max(sending_until[source], time.monotonic()) + seconds
                receiving_until[target] = max(receiving_until[target] + seconds, sending_until[source])
                heapq.heappush(in_flight, (receiving_until[target] + DELAY_SECONDS, target, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*heapq.heappop(in_flight)[1:])


if __name__ == "__main__":
    devices, paths = zip(*map(_new_namespace, range(int(sys.argv[1]))), strict=True)
    print(json.dumps(paths), flush=True)
    _relay(devices)
