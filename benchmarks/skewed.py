"""Compare a model of a positive series with one of its logarithm, on held-out points."""

import argparse

import torch
from common import add_series_option, header, read_series, row
from torch.distributions import LogNormal, Normal

from gpytorch_hat import HatGP, fit


def predict(x, y, held):
    model = HatGP(x[~held], y[~held])
    fit(model, progress=False)
    with torch.no_grad():
        normal = model.likelihood(model(x[held]))
    return normal.mean, normal.stddev


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_series_option(parser)
    header("series", "model of", "negative log density", "coverage of 95%", "lower limits below 0")
    for source in parser.parse_args().series:
        name, x, y = read_series(*source)
        folds = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)) % 5
        for label, kind, targets in (("y", Normal, y), ("log y", LogNormal, y.log())):
            scores = []
            for fold in range(5):
                held = folds == fold
                law = kind(*predict(x, targets, held))
                low, high = law.icdf(y.new_tensor([[0.025], [0.975]]))
                scores.append(
                    torch.stack(
                        [-law.log_prob(y[held]), (low < y[held]) & (y[held] < high), low < 0]
                    )
                )
            loss, coverage, negative = torch.cat(scores, 1).mean(1).tolist()
            row(name, label, f"{loss:.2f}", f"{coverage:.1%}", f"{negative:.1%}")
