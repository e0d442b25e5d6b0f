"""The peer: transformers' `MixtralModel` on `inputs_embeds`, in VMMoE's shape and with the same loss."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils import parametrize
from transformers import MixtralConfig, MixtralModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from benchmarks.timing import race
from vmmoe_jax.config import ModelConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CACHE = "cache" if "cache" in inspect.signature(MixtralModel.forward).parameters else "past_key_values"  # by version
# Inputs, targets, which positions are real if not all, and positions that restart in each window if rows are packed.
Example = tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]


class Setting(NamedTuple):
    experts: str
    bfloat16: bool
    compiled: bool


def settings(*, compiled: bool) -> list[Setting]:
    """bf16 is tried only where the hardware has it."""
    has_bfloat16 = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    precisions = [True] if DEVICE.type == "cuda" else sorted({False, has_bfloat16})
    found = [Setting(experts, half, False) for experts, half in itertools.product(("eager", "grouped_mm"), precisions)]
    return found + [Setting("grouped_mm", precisions[-1], True)] * compiled  # eager experts break the graph


class _InBfloat16(torch.nn.Module):
    """Autocast passes `grouped_mm` by, which would then multiply in the type of the master weights."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.bfloat16()


class Peer(torch.nn.Module):
    def __init__(self, model: ModelConfig, vector_width: int, setting: Setting) -> None:
        super().__init__()
        config = MixtralConfig(
            vocab_size=4,
            hidden_size=model.width,
            intermediate_size=model.expert_width,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            num_key_value_heads=model.heads,
            num_local_experts=model.experts,
            num_experts_per_tok=model.top_k,
            experts_implementation=setting.experts,
            attn_implementation="sdpa",
        )
        self.shape, self.setting, self.body = model, setting, MixtralModel(config)
        self.into = torch.nn.Linear(vector_width, model.width, bias=False)
        self.out = torch.nn.Linear(model.width, vector_width, bias=False)
        self.to(DEVICE)
        if setting.bfloat16 and setting.experts == "grouped_mm":
            for layer, name in itertools.product(self.body.layers, ("gate_up_proj", "down_proj")):
                parametrize.register_parametrization(layer.mlp.experts, name, _InBfloat16(), unsafe=True)
        if setting.compiled:
            self.body.compile()

    def autocast(self) -> torch.autocast:
        return torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.setting.bfloat16)

    def loss(
        self, inputs: torch.Tensor, targets: torch.Tensor, real: torch.Tensor | None, positions: torch.Tensor | None
    ) -> torch.Tensor:
        with self.autocast():
            # Padding is on the right, so the causal mask hides it and the fastest attention still applies.
            # From positions that restart, transformers makes the mask that keeps packed windows apart.
            outputs = self.body(
                inputs_embeds=self.into(inputs.float()),
                position_ids=positions,
                output_router_logits=True,
                use_cache=False,
            )
            predictions = self.out(outputs.last_hidden_state)
        distance = 1 - torch.cosine_similarity(predictions.float(), targets.float(), dim=-1)
        balance = load_balancing_loss_func(outputs.router_logits, self.shape.experts, self.shape.top_k, real)
        return (distance if real is None else distance[real]).mean() + 0.01 * balance

    @torch.inference_mode()
    def generate(self, openings: np.ndarray, steps: int) -> np.ndarray:
        new, cache, generated = torch.from_numpy(openings).to(DEVICE), None, []
        with self.autocast():
            for _ in range(steps):
                outputs = self.body(inputs_embeds=self.into(new), use_cache=True, **{CACHE: cache})
                new = torch.nn.functional.normalize(self.out(outputs.last_hidden_state[:, -1:]).float(), dim=-1)
                cache = getattr(outputs, CACHE)
                generated.append(new)
        return torch.cat(generated, 1).cpu().numpy()


def stepper(model: ModelConfig, examples: list[Example], setting: Setting) -> Callable[[int], object]:
    peer = Peer(model, examples[0][0].shape[-1], setting)
    optimizer = torch.optim.AdamW(peer.parameters(), fused=True)
    tensors = [[a if a is None else torch.from_numpy(a).to(DEVICE) for a in example] for example in examples]

    def step(number: int) -> float:
        loss = peer.loss(*tensors[number])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def best_setting(contender: Callable[[Setting], Callable[[int], object]], *, compiled: bool) -> Setting:
    """Tries each setting for a few rounds, one in memory at a time."""

    @functools.cache
    def seconds(setting: Setting) -> float:
        try:
            taken = race({"peer": contender(setting)}, rounds=3)["peer"]
        except Exception as error:  # each version of torch lacks other combinations
            print(f"peer, {setting}: failed, {str(error).splitlines()[0][:120]}")
            return float("inf")
        print(f"peer, {setting}: {taken:.3f} s", flush=True)
        return taken

    return min(settings(compiled=compiled), key=seconds)
