"""linear_operator's conformance suite, on every solver."""

import unittest
from unittest.mock import patch

import torch
from helpers import dense_hat, forced_solver
from linear_operator.test import linear_operator_test_case as suites

from gpytorch_hat._kernels.hat import HatLinearOperator


def hat_operator(batch, m, n=None):
    x1 = (torch.arange(m) + torch.rand(*batch, m) / 3)[..., torch.randperm(m), None]
    inputs = [x1] if n is None else [x1, m * torch.rand(*batch, n, 1)]
    scale = (1 + torch.rand(*batch, 1, 1)).requires_grad_()
    return HatLinearOperator(scale, torch.full((*batch, 1, 1), 2.5, requires_grad=True), *inputs)


def evaluate(operator):
    if hasattr(operator, "noise"):
        return evaluate(operator.prior) + torch.diag_embed(operator.noise)
    return operator.scale * dense_hat(operator.x1, operator.x2, operator.parameter).to(
        operator.dtype
    )


class Fast:
    """Take the paths for large problems at any size, and one solver."""

    solver = "band"

    def setUp(self):
        super().setUp()
        self.enterContext(patch("gpytorch_hat._solvers.choose.DENSE_LIMIT", 0))
        self.enterContext(patch("gpytorch_hat._operators.pointwise._SMALL_PRODUCT", 0))
        self.enterContext(forced_solver(self.solver))


class TestHat(suites.LinearOperatorTestCase, unittest.TestCase):
    seed = 0
    batch = ()
    should_test_sample = True
    should_call_cg = False
    should_call_lanczos = False

    def create_linear_op(self):
        return hat_operator(self.batch, 6)

    def evaluate_linear_op(self, linear_op):
        return evaluate(linear_op)

    def test_the_solver_is_reached(self):
        assert self.create_linear_op().system().factor.name == getattr(self, "solver", "dense")


class TestFastHat(Fast, TestHat):
    pass


class TestFastHatBatch(Fast, TestHat):
    batch = (2, 3)


class TestNoisy(TestHat):
    def create_linear_op(self):
        noise = (0.5 + torch.rand(*self.batch, 6)).requires_grad_()
        return super().create_linear_op().add_diagonal(noise)


class TestFastNoisyBatch(Fast, TestNoisy):
    batch = (3,)


class TestGraphHat(TestFastHat):
    solver = "graph"


class TestGraphNoisyBatch(TestFastNoisyBatch):
    solver = "graph"


class TestRectangular(Fast, suites.RectangularLinearOperatorTestCase, unittest.TestCase):
    seed = 0

    def create_linear_op(self):
        return hat_operator((3,), 5, 7)

    def evaluate_linear_op(self, linear_op):
        return evaluate(linear_op)
