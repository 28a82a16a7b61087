"""torchrun for one machine, on loopback and a free port. It takes torchrun's arguments, and exits as the ranks did."""

import os
import socket
import sys
from functools import partial
from unittest.mock import patch

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

_LOOPBACK = "127.0.0.1"


def main(arguments: list[str]) -> int:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, with a warning
    # Left to itself, torchrun's store listens on every interface, and takes anyone's word.
    listener = socket.create_server((_LOOPBACK, 0))
    address = [f"--master-addr={_LOOPBACK}", f"--local-addr={_LOOPBACK}", f"--master-port={listener.getsockname()[1]}"]
    store = partial(vars(static_tcp_rendezvous)["TCPStore"], master_listen_fd=listener.detach())
    with patch.object(static_tcp_rendezvous, "TCPStore", store):
        try:
            run.main([*address, *arguments])
        except SignalException as error:
            return 128 + error.sigval
        except ChildFailedError as error:  # the rank has said why, and a traceback would bury that
            return max(1, *(failure.exitcode for failure in error.failures.values()))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
