"""With this folder on PYTHONPATH, a vLLM server, its workers and its client all start with the rig."""

import sys

# Not gym workers, resource trackers or the `trl` launcher, which would pay for imports that they never use.
if {"vllm.entrypoints.cli.main", "--multiprocessing-fork", "fastgrpo"} & set(sys.orig_argv):
    from tests.gpu_stack import rig

    rig.hide_cuda()
    from tests.gpu_stack.rig import nccl

    nccl.install()
    if "fastgrpo" in sys.orig_argv:
        nccl.install_in_client()
    else:
        from tests.gpu_stack.rig import vllm_kernels

        vllm_kernels.install()
