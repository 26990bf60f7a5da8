"""The expert layer on torch's `grouped_mm`, in bfloat16 and eager mode."""

import numpy as np
import torch
from torch.nn import functional

from zoo.benchmarking.layer import CHECKED_TOKENS, Shape


class TorchLayer:
    version = str(torch.__version__)

    def __init__(self, shape: Shape, choices: np.ndarray, device: str) -> None:
        def draw(*size: int, scale: float = 1) -> torch.Tensor:
            return (scale * torch.randn(size, device=device)).bfloat16().requires_grad_()

        torch.manual_seed(0)
        tokens, hidden, width, experts, top_k = shape
        self.choices = torch.tensor(choices, device=device).long()
        self.x, self.weights, self.dout = draw(tokens, hidden), draw(tokens, top_k), draw(tokens, hidden).detach()
        self.w13 = draw(experts, 2 * width, hidden, scale=hidden**-0.5)
        self.w_down = draw(experts, hidden, width, scale=width**-0.5)

    def step(self) -> torch.Tensor:
        """The forward and backward passes, finished."""
        experts, order = self.choices.ravel().sort()
        ids = torch.arange(len(self.w13), device=order.device)
        ends = torch.searchsorted(experts, ids, right=True, out_int32=True)  # bincount would wait for the host
        rows = self.x.index_select(0, order // self.choices.shape[1])
        gate, up = functional.grouped_mm(rows, self.w13.mT, offs=ends).chunk(2, dim=1)
        rows = functional.grouped_mm(functional.silu(gate) * up, self.w_down.mT, offs=ends)
        y = (rows.index_select(0, order.argsort()).view(*self.choices.shape, -1) * self.weights[..., None]).sum(1)
        torch.autograd.grad(y, [self.x, self.weights, self.w13, self.w_down], self.dout)
        if y.is_cuda:
            torch.cuda.synchronize()
        return y.detach()

    def error(self) -> float:
        """The output's relative error, against the first tokens going through every expert in float32."""
        actual = self.step()[:CHECKED_TOKENS].float()
        with torch.no_grad():
            x, expected = self.x[:CHECKED_TOKENS].float(), torch.zeros_like(actual)
            for expert, (w13, w_down) in enumerate(zip(self.w13, self.w_down, strict=True)):
                gate, up = (x @ w13.float().T).chunk(2, dim=1)
                share = (self.weights * (self.choices == expert))[:CHECKED_TOKENS].float().sum(1, keepdim=True)
                expected += share * ((functional.silu(gate) * up) @ w_down.float().T)
            return float((actual - expected).norm() / expected.norm())
