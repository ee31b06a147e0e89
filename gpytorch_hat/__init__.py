"""A bounded hat kernel for GPyTorch, with a deformation monitor and exact sparse inference."""

from ._diagnostics.deformation import deformation
from ._diagnostics.monitor import DeformationMonitor
from ._diagnostics.report import DeformationReport
from ._errors import DeformationWarning
from ._fitting.fit import FitResult, fit
from ._kernels.gaps import lengthscale_bound
from ._kernels.hat import HatKernel
from ._kernels.parametric import FeatureKernel, WienerKernel
from ._kernels.periodic import PeriodicHatKernel
from ._kernels.sum import SumKernel
from ._kernels.wendland import WendlandKernel
from ._diagnostics.components import Component, Components, components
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
    "FeatureKernel",
    "WienerKernel",
    "PeriodicHatKernel",
    "SumKernel",
    "WendlandKernel",
    "Component",
    "Components",
    "components",
    "lengthscale_bound",
]
