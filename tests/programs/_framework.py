"""What a sweep needs of a framework."""

import importlib
from abc import ABC, abstractmethod

from tests.programs._templates import Recipes

MODULES = {
    "torch": "tests.exact.programs",
    "jax": "tests.programs._jax",
    "tensorflow": "tests.programs._tensorflow",
    "paddle": "tests.programs._paddle",
}


class Framework(ABC):
    name: str
    recipes: Recipes

    @abstractmethod
    def use_one_thread(self):
        """Set the process up for a sweep of tiny programs, before any has run."""

    @abstractmethod
    def profile_of(self, seed):
        """The name of the mix of families that a seed draws from."""

    @abstractmethod
    def generate(self, seed, *, last=None):
        """The program of a seed. With a recipe as `last`, a short one that ends in it, or None if it does not fit."""

    @abstractmethod
    def check(self, program):
        """The `Result` of comparing `exact` with the loop."""

    @abstractmethod
    def script(self, program):
        """A file that repeats the comparison, when run with the repository's root on the path."""

    def programs_ending_in(self, recipe, start=0):
        for seed in range(start, start + 200):
            program = self.generate(seed, last=recipe)
            if program is not None:
                yield program


def load(name):
    """Only this imports a framework."""
    return importlib.import_module(MODULES[name]).FRAMEWORK
