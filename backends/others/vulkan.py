"""Vulkan, for the GPUs of Android devices."""

from __future__ import annotations

from typing import Any

from unclone.backends.others import common


def _partitioner() -> Any:
    module = common.imported("vulkan.partitioner.vulkan_partitioner", "Install ExecuTorch again.")
    return module.VulkanPartitioner()


BACKEND = common.compiler("vulkan", "Vulkan", "VulkanBackend", _partitioner)
