"""What a causal method is given: pairs, their answers, and how their tokens line up."""
