from ._kernels.hat import HatKernel
from ._kernels.gaps import lengthscale_bound
from ._errors import DeformationWarning
