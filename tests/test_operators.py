"""linear_operator's conformance suite, on the dense and on the sparse solver."""

import unittest
from unittest.mock import patch

import torch
from helpers import dense_hat
from linear_operator.test import linear_operator_test_case as suites

from gpytorch_hat._operators.terms import HatLinearOperator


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
    """Take the paths for large problems at any size."""

    def setUp(self):
        super().setUp()
        for name in ("exact.DENSE_LIMIT", "pointwise.DENSE_LIMIT", "pointwise._SMALL_PRODUCT"):
            self.enterContext(patch(f"gpytorch_hat._operators.{name}", 0))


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


class TestRectangular(Fast, suites.RectangularLinearOperatorTestCase, unittest.TestCase):
    seed = 0

    def create_linear_op(self):
        return hat_operator((3,), 5, 7)

    def evaluate_linear_op(self, linear_op):
        return evaluate(linear_op)
