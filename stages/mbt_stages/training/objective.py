"""GRPO's equations."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Eq. 8, for one group a row."""
    rewards = rewards.double()  # in float32, equal rewards can differ from their mean by a tenth of epsilon
    spread = rewards.std(-1, correction=0, keepdim=True)
    return torch.div(rewards - rewards.mean(-1, keepdim=True), spread + epsilon).float()


def token_losses(
    policy: Tensor, old: Tensor, reference: Tensor, advantages: Tensor, clip: float, beta: float
) -> dict[str, Tensor]:
    """Eq. 9, negated and before its means, from each token's log-probabilities. The KL term is the k3 estimator."""
    ratio = (policy - old).exp()
    surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    kl = (reference - policy).exp() - (reference - policy) - 1
    return {"loss": beta * kl - surrogate, "kl": kl, "clipped": surrogate < ratio * advantages}
