"""How a concept's hidden state becomes a probability for each expert. Always in true float32: near ties decide."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.layers import Hidden, Linear, random_param

Logits = Float[Array, "rows length experts"]

_TEMPERATURE = 0.3  # X-MoE's: fixed in the losses, and where the gate's own starts


class Router(nnx.Module):
    def __init__(self, config: ModelConfig, domains: int) -> None:
        self.clusters = tuple(config.cluster_of_expert)
        # Domains start with a slight lean toward different clusters, and learn the rest.
        home = jnp.arange(domains) % config.cluster_count
        self.domain_bias = nnx.Param(0.1 * jax.nn.one_hot(home, config.cluster_count))

    def __call__(self, x: Hidden, domain: Int[Array, "rows length"]) -> tuple[Logits, Logits]:
        """The logits that the losses see, and those of the gates. They order the experts alike."""
        with jax.default_matmul_precision("highest"):
            logits = self.logits(x.astype(jnp.float32))
        logits += jax.nn.one_hot(domain, len(self.domain_bias)) @ self.domain_bias[:, jnp.array(self.clusters)]
        return logits, self.sharpened(logits)

    def logits(self, x: Hidden) -> Logits:
        raise NotImplementedError

    def sharpened(self, logits: Logits) -> Logits:
        return logits


class SoftmaxRouter(Router):
    def __init__(self, config: ModelConfig, domains: int, *, noise: Noise) -> None:
        super().__init__(config, domains)
        self.scores = Linear(config.width, config.experts, gain=0.5, noise=noise)

    def logits(self, x: Hidden) -> Logits:
        return self.scores(x)


class XMoERouter(Router):
    """Cosines in a narrow space (Chi et al., 2022), so that routing does not pull hidden states toward the experts."""

    def __init__(self, config: ModelConfig, domains: int, *, noise: Noise) -> None:
        super().__init__(config, domains)
        narrow = max(config.experts // 2, 2)
        self.project = Linear(config.width, narrow, noise=noise)
        self.embeddings = random_param(noise, (narrow, config.experts), std=0.1)
        self.log_temperature = nnx.Param(jnp.full((), math.log(_TEMPERATURE)))

    def logits(self, x: Hidden) -> Logits:
        return unit(self.project(x)) @ unit(self.embeddings[...].T).T / _TEMPERATURE

    def sharpened(self, logits: Logits) -> Logits:
        return logits * _TEMPERATURE * jnp.exp(-self.log_temperature[...])


ROUTERS = {"softmax": SoftmaxRouter, "xmoe": XMoERouter}
