"""A bounded hat kernel for GPyTorch, with a deformation monitor and exact sparse inference."""

from ._backtest import backtest
from ._diagnostics.components import Component, Components, components
from ._diagnostics.deformation import deformation
from ._diagnostics.generalization import generalization_error
from ._diagnostics.leave_one_out import leave_one_out
from ._diagnostics.monitor import DeformationMonitor
from ._diagnostics.report import DeformationReport
from ._diagnostics.solver import solver
from ._errors import DeformationWarning
from ._fitting.average import AveragedPosterior, average
from ._fitting.fit import fit
from ._fitting.profile import LikelihoodTerms, lml_profile, lml_terms
from ._fitting.result import FitResult
from ._kernels.gap_bounds import lengthscale_bound, margin_bound
from ._kernels.hat import HatKernel
from ._kernels.parametric import FeatureKernel, WienerKernel
from ._kernels.periodic import PeriodicHatKernel
from ._kernels.rounded import RoundedHatKernel
from ._kernels.sum import SumKernel
from ._kernels.wendland import WendlandKernel
from ._model import HatGP

__all__ = [
    "AveragedPosterior",
    "Component",
    "Components",
    "DeformationMonitor",
    "DeformationReport",
    "DeformationWarning",
    "FeatureKernel",
    "FitResult",
    "HatGP",
    "HatKernel",
    "LikelihoodTerms",
    "PeriodicHatKernel",
    "RoundedHatKernel",
    "SumKernel",
    "WendlandKernel",
    "WienerKernel",
    "average",
    "backtest",
    "components",
    "deformation",
    "fit",
    "generalization_error",
    "leave_one_out",
    "lengthscale_bound",
    "lml_profile",
    "lml_terms",
    "margin_bound",
    "solver",
]
