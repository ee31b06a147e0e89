"""Recompute Figures 1 to 7 of Liu, Lyu, Huo, Wang and Chen (2022), on one sheet.

The data are y = sin x + 5 at 50 random points in [-20, 20]. As in the paper, the prior has
mean zero and variance one, and there is next to no noise.
"""

import argparse
import warnings

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from matplotlib.patches import Ellipse

from gpytorch_hat import DeformationWarning, HatKernel, lml_profile, lml_terms, plot


class PaperModel(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, lengthscale=1.0):
        noise = torch.full_like(y, 1e-6)
        super().__init__(x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.covar_module = kernel.double()
        kernel.lengthscale = lengthscale

    def forward(self, x):
        mean = torch.zeros_like(x[..., 0])
        return gpytorch.distributions.MultivariateNormal(mean, self.covar_module(x))


def draw_profile(ax, model):
    lengthscales = np.geomspace(1e-5, 1e5, 400)
    ax.loglog(lengthscales, 100 - lml_profile(model, lengthscales).total)
    ax.set(xlabel="lengthscale", ylabel="100 - log likelihood")


def draw_ellipse(ax, lengthscale, targets=None):
    """Draw the kernel matrix of two points one apart: its semi-axes are its eigenvalues."""
    x = torch.tensor([0.0, 1.0], dtype=torch.float64)
    model = PaperModel(x, x if targets is None else x.new_tensor(targets), HatKernel(), lengthscale)
    minor, major = torch.linalg.eigvalsh(model.covar_module(x).to_dense()).tolist()
    ax.add_patch(Ellipse((0, 0), 2 * major, 2 * minor, angle=45, fill=False))
    terms = lml_terms(model)
    if targets is None:
        ax.set_xlabel(f"l = {lengthscale:g}: complexity {terms.complexity:.2f}")
    else:
        ax.annotate("", targets, (0, 0), arrowprops={"arrowstyle": "->", "color": "C0"})
        ax.set_xlabel(f"l = {lengthscale:g}: data fit {terms.data_fit:.2f}")
    ax.set(xlim=(-1.8, 1.8), ylim=(-1.8, 1.8), aspect="equal", xticks=[], yticks=[])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", default="paper_figures.png")
    path = parser.parse_args().figure

    warnings.simplefilter("ignore", DeformationWarning)  # The short lengthscales are the point.
    x = torch.from_numpy(np.random.default_rng(0).uniform(-20, 20, 50))
    y, curve = x.sin() + 5, np.linspace(-20, 20, 500)
    sheet = plt.figure(figsize=(13, 13), layout="constrained")
    rows = sheet.subfigures(4, height_ratios=[3, 2.6, 3.2, 4])
    panels = [*rows[0].subfigures(1, 3), *rows[1].subfigures(1, 2), rows[2], rows[3]]
    titles = (
        "the function and its samples",
        "likelihood of the RBF kernel",
        "likelihood of the hat kernel",
        "the kernel matrix of two points",
        "the same, with the targets",
        "the posterior with a short and a long lengthscale",
        "the kernel matrix with a short and a long lengthscale",
    )
    for number, (panel, title) in enumerate(zip(panels, titles, strict=True), 1):
        panel.suptitle(f"Figure {number}: {title}")

    panels[0].subplots().plot(curve, np.sin(curve) + 5, "C0", x, y, "k.")
    draw_profile(panels[1].subplots(), PaperModel(x, y, RBFKernel()))
    draw_profile(panels[2].subplots(), PaperModel(x, y, HatKernel()))
    for panel, targets in ((panels[3], None), (panels[4], (1.2, 0.5))):
        for ax, lengthscale in zip(panel.subplots(1, 3), (1.1, 2.0, 10.0), strict=True):
            draw_ellipse(ax, lengthscale, targets)
    for panel, draw in ((panels[5], plot.posterior), (panels[6], plot.kernel_matrix)):
        for ax, lengthscale in zip(panel.subplots(1, 2), (0.5, 10.0), strict=True):
            draw(PaperModel(x, y, HatKernel(), lengthscale), ax=ax)
            ax.set_xlabel(f"l = {lengthscale:g}")
    sheet.savefig(path, dpi=90)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
