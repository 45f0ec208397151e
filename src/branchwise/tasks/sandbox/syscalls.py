"""A seccomp filter, for what namespaces and resource limits leave open.

Without further processes or threads, a limit on one process's memory and time is a limit on all.
The limit on processes would not do, as the kernel does not apply it to root.
"""

import errno
import platform
import struct

from branchwise.errors import InputError

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
REFUSED = {  # each call's number on those two
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    # Some kinds of socket ignore the network namespace.
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    # Memory that is not counted as the process's own.
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The user's keys.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06  # classic BPF
_NUMBER, _ARCHITECTURE = 0, 4  # offsets in the kernel's seccomp_data
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_X32 = 0x40000000  # from here on, the same calls have other numbers


def seccomp_filter() -> bytes:
    if (machine := platform.machine()) not in ARCHITECTURES:
        raise InputError(f"the sandbox runs on {' and '.join(ARCHITECTURES)}, and not on {machine}")
    column = [*ARCHITECTURES].index(machine)
    # An instruction is its operation, how many to skip if it holds and if not, and its operand.
    refuse = (_RETURN, 0, 0, _REFUSE)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers in REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), refuse]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
