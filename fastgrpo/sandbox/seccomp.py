"""The system calls that the sandbox refuses, as the filter that bubblewrap loads.

Resource limits do not stop root from making processes, and do not count memory that the kernel holds.
"""

import errno
import platform
import struct

# For each processor: its audit number, and its column in _REFUSED.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_REFUSED = {
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "socket": (41, 198),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "io_uring_setup": (425, 425),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "fallocate": (285, 47),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_CALL, _ARCHITECTURE = 0, 4  # offsets in the kernel's seccomp_data
_X32_CALLS = 0x40000000
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.EPERM)


def program() -> bytes:
    """Return the filter. An instruction is an operation, how many to skip if it holds and if not, and an operand."""
    architecture, column = MACHINES[platform.machine()]
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    steps += [(_LOAD, 0, 0, _CALL), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE]
    for numbers in _REFUSED.values():
        number = numbers[column]
        if number is not None:  # aarch64 has no fork
            steps += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _ALLOW])
