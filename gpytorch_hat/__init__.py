"""A bounded hat kernel for GPyTorch, with a deformation monitor and exact sparse inference."""

from ._diagnostics.deformation import deformation
from ._diagnostics.monitor import DeformationMonitor
from ._diagnostics.report import DeformationReport
from ._errors import DeformationWarning
from ._fitting.fit import FitResult, fit
from ._kernels.gaps import lengthscale_bound
from ._kernels.hat import HatKernel
from ._model import HatGP

__all__ = [
    "DeformationMonitor",
    "DeformationReport",
    "DeformationWarning",
    "FitResult",
    "HatGP",
    "HatKernel",
    "deformation",
    "fit",
    "lengthscale_bound",
]
