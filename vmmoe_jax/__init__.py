"""Mixture-of-experts models that predict the next concept. JAX and PyTorch are imported on first use."""

from data_prep.errors import UserError
from vmmoe_jax.api import decode, evaluate, export, inspect, load, plan, prepare, search, train, train_decoder
from vmmoe_jax.registry import register
from vmmoe_jax.settings import setting

__all__ = [
    "UserError",
    "decode",
    "evaluate",
    "export",
    "inspect",
    "load",
    "plan",
    "prepare",
    "register",
    "search",
    "setting",
    "train",
    "train_decoder",
]
