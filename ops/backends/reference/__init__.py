"""The reference back end: plain NumPy, one primitive at a time. It defines what every other back end must give."""

from functools import partial

import numpy as np

from tensorops.ops.backends import Executable, StepFunction, link
from tensorops.ops.backends.reference import elementwise, structural
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.planning.plan import Plan, Step
from tensorops.schemas.limits import Limits


class ReferenceBackend:
    def compile(self, plan: Plan) -> Executable:
        return link(plan, partial(implement, limits=plan.limits))

    def warm_up(self) -> None:
        """There is nothing to compile."""


def implement(step: Step, limits: Limits) -> StepFunction:
    primitive, params = step.result.primitive, step.result.params
    if step.formula is None:
        extra = {"limits": limits} if primitive is Structural.NONZERO else {}
        return partial(structural.FUNCTIONS[Structural(primitive)], **params, **extra)
    evaluate = elementwise.evaluator(step.formula)
    if primitive is Structural.REDUCE:
        return lambda *operands: structural.reduce(np.asarray(evaluate(*operands)), **params)
    return evaluate
