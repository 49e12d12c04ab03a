"""On PYTHONPATH, this lets a server's NCCL ranks share one GPU. It is slow, and only for tests.

NCCL refuses a GPU that it sees twice on one host. With a host id for each worker, it takes them for
different hosts, and connects them by sockets on loopback.
"""

import os
import sys

if sys.orig_argv[-2:] == ["stretto.deploy.child", "receiver"]:
    os.environ["NCCL_HOSTID"] = f"receiver-{os.getpid()}"

if "stretto.deploy.child worker" in " ".join(sys.orig_argv):  # or its spare
    os.environ["NCCL_HOSTID"] = f"worker-{os.getpid()}"

    from stretto.worker import startup

    claim_device = startup._claim_device
    startup._claim_device = lambda settings, gpu: claim_device(settings, 0)
