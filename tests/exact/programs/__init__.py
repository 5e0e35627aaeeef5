"""PyTorch's part of `tests.programs`. Its programs edit tensors in place, nest modules and branch in Python."""

import torch

from tests.exact.programs._check import check, check_program
from tests.exact.programs._generate import generate, profile_of
from tests.exact.programs._operators import define_sum_pairs
from tests.exact.programs._recipes import RECIPES
from tests.programs import Framework

__all__ = ["FRAMEWORK", "check", "define_sum_pairs"]


class _Torch(Framework):
    name = "torch"
    recipes = RECIPES

    def use_one_thread(self):
        torch.set_num_threads(1)

    def profile_of(self, seed):
        return profile_of(seed)

    def generate(self, seed, *, last=None):
        return generate(seed, last=last)

    def check(self, program):
        return check_program(program)

    def script(self, program):
        return program.script()


FRAMEWORK = _Torch()
