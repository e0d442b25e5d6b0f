"""How to sample. Apart from the sampler, so that the command line can show its defaults without loading JAX."""

import math
from dataclasses import dataclass
from numbers import Integral

from data_prep.errors import UserError

MAX_DRAFTS = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # scales the noise that a sample starts from. At 0 the mean head stands in
    # How far a sample leans toward its context; 1 is as trained. At 1, rollouts cling closer than real text does.
    guidance: float = 0.8
    drafts: int = 4  # samples a step, for the rank head to choose among
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 <= self.guidance < math.inf):
            raise UserError(f"temperature and guidance are numbers from 0, not {self.temperature} and {self.guidance}")
        if not (isinstance(self.drafts, Integral) and 1 <= self.drafts <= MAX_DRAFTS):
            raise UserError(f"drafts is a whole number from 1 to {MAX_DRAFTS}, not {self.drafts}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise UserError(f"the seed is a whole number from 0 to {2**32 - 1}, not {self.seed}")
