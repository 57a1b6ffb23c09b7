"""A model of what a call costs on one Arm core. No real processor has been compared with it.

qemu runs the file on ExecuTorch's aarch64 libraries and simulates the caches. llvm-mca prices the
instructions that ran. An operator takes as long as its instructions or its memory traffic,
whichever is slower.
"""

from arm_model.calls import ModelledCall, model_call, model_ncnn_call
from arm_model.cores import CORES, Core

__all__ = ["CORES", "Core", "ModelledCall", "model_call", "model_ncnn_call"]
