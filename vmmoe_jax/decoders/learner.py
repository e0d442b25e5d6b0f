"""An inversion model in training: its start, its loss, its optimiser and its checkpoints."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float32
from torch.nn import functional

from data_prep.errors import UserError
from vmmoe_jax.decoders.networks import InversionModel, fill, hollow_inverter, loading, t5_parts
from vmmoe_jax.decoders.options import DecoderConfig
from vmmoe_jax.decoders.trained import STEP, VOCABULARY, WEIGHTS, load_tensors, save_tensors

_PADDING = -100
_LINEAR = 0.1  # a scale at which GELU is nearly a straight line
_RIDGE = 25.0


def new_inverter(config: DecoderConfig, width: int) -> InversionModel:
    """The base model, behind a projection that `start_from_words` has yet to fit."""
    with loading(f"the base model {config.base}"):
        inverter = hollow_inverter(*t5_parts(config.base), width=width, slots=config.slots)
        t5 = transformers.T5ForConditionalGeneration.from_pretrained(config.base, dtype=torch.float32)
    weights = {name: torch.zeros(like.shape) for name, like in inverter.named_parameters()}
    weights["embedding_transform.0.weight"] = _LINEAR * torch.eye(width)
    fill(inverter, weights | {f"encoder_decoder.{name}": weight for name, weight in t5.state_dict().items()})
    return inverter


@torch.no_grad()
def start_from_words(
    inverter: InversionModel, vectors: Float32[np.ndarray, "n width"], tokens: Sequence[np.ndarray]
) -> None:
    """Fits the projection by ridge regression, so that the slots hold the embeddings of the tokens likely in the text.

    T5 already knows how to copy from such an input. From a random projection it is slow to read the vector at all.
    """
    *first, last = inverter.embedding_transform
    embeddings, slots = inverter.encoder_decoder.shared.weight, inverter.num_repeat_tokens
    hidden = torch.nn.Sequential(*first)(torch.from_numpy(vectors).to(inverter.device))
    features = functional.pad(hidden, (0, 1), value=1.0)
    sums = features.new_zeros(len(embeddings), features.shape[1])  # of the features, over each token's occurrences
    for row, its_tokens in zip(features, tokens, strict=True):
        sums.index_add_(0, torch.from_numpy(its_tokens).to(sums.device), row.expand(len(its_tokens), -1))
    # Tokens are dealt to the slots by id, which leaves each with only a word or two of a sentence.
    targets = torch.cat([embeddings[slot::slots].T @ sums[slot::slots] for slot in range(slots)])
    ridge = _RIDGE * _LINEAR**2 * torch.eye(features.shape[1], device=sums.device)
    solution = torch.linalg.solve((features.T @ features + ridge).double(), targets.T.double()).T
    last.weight.copy_(solution[:, :-1])
    last.bias.copy_(solution[:, -1])


class Learner:
    """Dropout stays off: the noise on the vectors does its work, and no step touches PyTorch's generator."""

    def __init__(self, inverter: InversionModel, vocabulary: Bool[torch.Tensor, " tokens"]) -> None:
        self.inverter, self._vocabulary = inverter, vocabulary
        t5 = inverter.encoder_decoder
        # Frozen embeddings, and a softmax over only the tokens that occur, save up to half of a step.
        t5.shared.requires_grad_(False)
        t5.lm_head.requires_grad_(False)
        scale = t5.model_dim**-0.5 if t5.config.scale_decoder_outputs else 1.0
        self._head = scale * t5.lm_head.weight[vocabulary.to(inverter.device)]
        self._place_in_head = (vocabulary.cumsum(0) - 1).to(inverter.device)
        self._trained = {name: weight for name, weight in inverter.named_parameters() if weight.requires_grad}
        groups = [{"params": [weight]} for weight in self._trained.values()]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, fused=True)

    def loss(self, vectors: Float32[np.ndarray, "n width"], tokens: Sequence[np.ndarray]) -> torch.Tensor:
        """The inverter's own cross-entropy, over the vocabulary of the training texts."""
        t5, device = self.inverter.encoder_decoder, self.inverter.device
        rows = [torch.from_numpy(row).long() for row in tokens]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_PADDING).to(device)
        slots, _ = self.inverter.embed_and_project(None, None, torch.from_numpy(vectors).to(device))
        hidden = t5.decoder(
            input_ids=t5.prepare_decoder_input_ids_from_labels(labels),
            encoder_hidden_states=t5.encoder(inputs_embeds=slots).last_hidden_state,
            use_cache=False,
        ).last_hidden_state
        scored = (labels != _PADDING) & self._vocabulary.to(device)[labels.clamp(min=0)]
        return functional.cross_entropy(hidden[scored] @ self._head.T, self._place_in_head[labels[scored]])

    def learn(self, vectors: Float32[np.ndarray, "n width"], tokens: Sequence[np.ndarray], rate: float) -> float:
        loss = self.loss(vectors, tokens)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            raise UserError("training diverged: start again in a new folder, with a lower learning_rate")
        # T5's tensors differ a hundredfold in size, so each moves by a share of its own, as in its pretraining.
        sizes = torch.stack([weight.detach().norm() / weight.numel() ** 0.5 for weight in self._trained.values()])
        for size, group in zip(sizes.tolist(), self._optimiser.param_groups, strict=True):
            group["lr"] = rate * max(size, 1e-3)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()

    def save(self, folder: Path, step: int) -> None:
        """Replacing the weights commits the checkpoint. Until then, the previous step's optimiser is kept."""
        state = self._optimiser.state
        moments = {f"{name}/{key}": value for name, w in self._trained.items() for key, value in state[w].items()}
        save_tensors(_optimiser_path(folder, step), moments)
        weights = dict(self.inverter.named_parameters()) | {STEP: torch.tensor(step), VOCABULARY: self._vocabulary}
        save_tensors(folder / WEIGHTS, {name: w.detach() for name, w in weights.items()})
        for stale in set(folder.glob(_optimiser_path(folder, "*").name)) - {_optimiser_path(folder, step)}:
            stale.unlink()

    def resume(self, folder: Path, step: int) -> None:
        with loading(f"the optimiser's state in {folder}"):
            moments = load_tensors(_optimiser_path(folder, step))
            for name, weight in self._trained.items():
                keys = "step", "exp_avg", "exp_avg_sq"
                self._optimiser.state[weight] = {key: moments[f"{name}/{key}"].to(self.inverter.device) for key in keys}


def _optimiser_path(folder: Path, step: int | str) -> Path:
    return folder / f"optimiser-{step}.safetensors"
