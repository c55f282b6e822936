"""Released names."""

from acceptance.former import moved

__getattr__ = moved("scheduling.gpu_monitor", "MARK", Lookout="GpuMonitor")
